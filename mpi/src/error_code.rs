//! Error classes, codes and their strings.
//!
//! Each failure gets a code of its own: its class in the low bits, and above them a place in a ring
//! of recent messages, where `MPI_Error_string` finds the values involved. Every such code is at most
//! `MPI_ERR_LASTCODE`; those that the program adds lie above.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use crate::abi::*;
use crate::argument::Out;
use crate::error::{Result, bail, ensure, error};
use crate::lock;

const CLASS_BITS: u32 = ERR_ABI.ilog2() + 1;
/// The places in the ring. In each ABI their codes are above every class, and at most `MPI_ERR_LASTCODE`.
const PLACES: RangeInclusive<c_int> = 1024 >> CLASS_BITS..=16383 >> CLASS_BITS;

macro_rules! classes {
    ($($class:ident $meaning:literal)+) => {
        /// The name and meaning of a predefined class.
        fn describe(class: c_int) -> Option<String> {
            match class {
                $($class => Some(concat!("MPI_", stringify!($class), ": ", $meaning).into()),)+
                _ => {
                    let (_, name) = CLASS_NAMES.iter().find(|(known, _)| *known == class)?;
                    Some(format!("{name}: a failure in an interface that Farside lacks"))
                }
            }
        }
    };
}

classes! {
    SUCCESS "no error"
    ERR_BUFFER "a buffer cannot be used"
    ERR_COUNT "a count cannot be used"
    ERR_TYPE "a datatype cannot be used"
    ERR_TAG "a tag cannot be used"
    ERR_COMM "a communicator cannot be used"
    ERR_RANK "a rank cannot be used"
    ERR_REQUEST "a request cannot be used"
    ERR_ROOT "a root cannot be used"
    ERR_GROUP "a group cannot be used"
    ERR_OP "an operation cannot be used"
    ERR_TOPOLOGY "a topology cannot be used"
    ERR_DIMS "dimensions cannot be used"
    ERR_ARG "an argument cannot be used"
    ERR_UNKNOWN "a failure of unknown cause"
    ERR_TRUNCATE "more data than the receiving side describes"
    ERR_OTHER "a failure that no other class describes"
    ERR_INTERN "a fault in the library"
    ERR_PENDING "the request has not completed"
    ERR_IN_STATUS "the statuses hold the error codes"
    ERR_ACCESS "no permission"
    ERR_AMODE "a file mode cannot be used"
    ERR_ASSERT "an assertion cannot be used"
    ERR_BAD_FILE "a file name cannot be used"
    ERR_BASE "a base address cannot be used"
    ERR_CONVERSION "a value cannot be converted"
    ERR_DISP "a displacement cannot be used"
    ERR_DUP_DATAREP "the data representation is already defined"
    ERR_FILE_EXISTS "the file exists"
    ERR_FILE_IN_USE "the file is in use"
    ERR_FILE "a file handle cannot be used"
    ERR_INFO_KEY "an info key cannot be used"
    ERR_INFO_NOKEY "the info object lacks the key"
    ERR_INFO_VALUE "an info value cannot be used"
    ERR_INFO "an info object cannot be used"
    ERR_IO "reading or writing failed"
    ERR_KEYVAL "an attribute key cannot be used"
    ERR_LOCKTYPE "a lock type cannot be used"
    ERR_NAME "the service name is not published"
    ERR_NO_MEM "out of memory"
    ERR_NOT_SAME "the ranks passed different arguments"
    ERR_NO_SPACE "out of disk space"
    ERR_NO_SUCH_FILE "the file does not exist"
    ERR_PORT "a port name cannot be used"
    ERR_QUOTA "over quota"
    ERR_READ_ONLY "the file is read-only"
    ERR_RMA_ATTACH "memory cannot be attached"
    ERR_RMA_CONFLICT "accesses to a window conflict"
    ERR_RMA_RANGE "an access is outside the window"
    ERR_RMA_SHARED "memory cannot be shared"
    ERR_RMA_SYNC "the epoch does not allow the call"
    ERR_SERVICE "a service name cannot be used"
    ERR_SIZE "a size cannot be used"
    ERR_SPAWN "processes could not be started"
    ERR_UNSUPPORTED_DATAREP "the data representation is not supported"
    ERR_UNSUPPORTED_OPERATION "the call is not supported"
    ERR_WIN "a window cannot be used"
    ERR_RMA_FLAVOR "the window's flavour does not offer the call"
    ERR_PROC_ABORTED "a peer is gone"
    ERR_VALUE_TOO_LARGE "a value does not fit its variable"
    ERR_SESSION "a session cannot be used"
    ERR_ERRHANDLER "an error handler cannot be used"
    ERR_ABI "the ABI's Fortran settings cannot be changed"
    ERR_LASTCODE "the last predefined code"
}

struct Codes {
    /// The code and text of the latest failure at each place.
    recent: BTreeMap<c_int, (c_int, String)>,
    next_place: c_int,
    /// What the program has added. A class is its own class.
    added: BTreeMap<c_int, Added>,
}

struct Added {
    class: c_int,
    string: Option<Vec<u8>>,
}

static CODES: Mutex<Codes> = Mutex::new(Codes {
    recent: BTreeMap::new(),
    next_place: *PLACES.start(),
    added: BTreeMap::new(),
});

/// The value of the attribute `MPI_LASTUSEDCODE`.
pub static LAST_CLASS: AtomicI32 = AtomicI32::new(ERR_LASTCODE);

/// The name of `class`, such as `MPI_ERR_TYPE`.
pub fn name(class: c_int) -> String {
    let name = describe(class).and_then(|text| text.split(':').next().map(Into::into));
    name.unwrap_or_else(|| format!("error code {class}"))
}

/// The code for a failure of `class`, whose string is `text`.
pub fn record(class: c_int, text: String) -> c_int {
    // Programs compare a result with MPI_ERR_IN_STATUS itself, and expect their own codes back.
    if class == ERR_IN_STATUS || !(ERR_BUFFER..=ERR_ABI).contains(&class) {
        return class;
    }
    let mut codes = lock(&CODES);
    let place = codes.next_place;
    codes.next_place = if place == *PLACES.end() { *PLACES.start() } else { place + 1 };
    let code = place << CLASS_BITS | class;
    codes.recent.insert(place, (code, text));
    code
}

pub fn class_of(code: c_int) -> Result<c_int> {
    let low_bits = code % (1 << CLASS_BITS);
    if describe(code).is_some() {
        Ok(code)
    } else if PLACES.contains(&(code >> CLASS_BITS)) && (ERR_BUFFER..=ERR_ABI).contains(&low_bits) {
        Ok(low_bits)
    } else {
        let class = lock(&CODES).added.get(&code).map(|added| added.class);
        class.ok_or_else(|| error!(ERR_ARG, "{code} is not an error code"))
    }
}

pub fn text_of(code: c_int) -> Result<Vec<u8>> {
    let class = class_of(code)?;
    let codes = lock(&CODES);
    Ok(match (codes.added.get(&code), codes.recent.get(&(code >> CLASS_BITS))) {
        (Some(added), _) => added.string.clone().unwrap_or_default(),
        (_, Some((latest, text))) if *latest == code => text.clone().into(),
        _ => describe(class).unwrap_or_default().into(),
    })
}

pub fn class(code: c_int, class: Out<c_int>) -> Result {
    class.give(class_of(code)?)
}

pub unsafe fn string(code: c_int, string: Out<c_char>, length: Out<c_int>) -> Result {
    // SAFETY: the caller's promise.
    length.give(unsafe { string.set_string(&text_of(code)?, MAX_ERROR_STRING) })
}

impl Codes {
    /// Adds a code to `class`, or a new class.
    fn add(&mut self, class: Option<c_int>) -> c_int {
        let code = self.added.last_key_value().map_or(ERR_LASTCODE, |(&last, _)| last) + 1;
        self.added.insert(code, Added { class: class.unwrap_or(code), string: None });
        code
    }

    fn added(&mut self, code: c_int) -> Result<&mut Added> {
        self.added.get_mut(&code).ok_or_else(|| {
            error!(ERR_ARG, "{code} is not an error class or code that the program added")
        })
    }

    fn remove(&mut self, code: c_int, is_class: bool) -> Result {
        let added = self.added(code)?;
        ensure!(
            (added.class == code) == is_class,
            ERR_ARG,
            "{code} is not an error {}",
            if is_class { "class" } else { "code" }
        );
        ensure!(
            added.string.is_none(),
            ERR_ARG,
            "{code} still has a string; call MPI_Remove_error_string first"
        );
        if let Some((member, _)) =
            self.added.iter().find(|&(&other, added)| other != code && added.class == code)
        {
            bail!(
                ERR_ARG,
                "class {code} still has the code {member}; call MPI_Remove_error_code first"
            );
        }
        self.added.remove(&code);
        LAST_CLASS.store(
            self.added.values().map(|added| added.class).fold(ERR_LASTCODE, c_int::max),
            Relaxed,
        );
        Ok(())
    }
}

pub fn add_class(class: Out<c_int>) -> Result {
    let mut codes = lock(&CODES);
    class.set(codes.add(None));
    LAST_CLASS.store(class.get(), Relaxed);
    Ok(())
}

pub fn add_code(class: c_int, code: Out<c_int>) -> Result {
    ensure!(
        class != SUCCESS && class_of(class)? == class,
        ERR_ARG,
        "{class} is not an error class"
    );
    code.give(lock(&CODES).add(Some(class)))
}

pub fn add_string(code: c_int, string: &CStr) -> Result {
    let length = string.count_bytes();
    ensure!(
        length < MAX_ERROR_STRING as usize,
        ERR_ARG,
        "the string has {length} characters, but MPI_MAX_ERROR_STRING is {MAX_ERROR_STRING}"
    );
    lock(&CODES).added(code)?.string = Some(string.to_bytes().into());
    Ok(())
}

pub fn remove_class(class: c_int) -> Result {
    lock(&CODES).remove(class, true)
}

pub fn remove_code(code: c_int) -> Result {
    lock(&CODES).remove(code, false)
}

pub fn remove_string(code: c_int) -> Result {
    ensure!(lock(&CODES).added(code)?.string.take().is_some(), ERR_ARG, "{code} has no string");
    Ok(())
}
