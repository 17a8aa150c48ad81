//! Info objects. Keys keep the order in which they were first set.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::sync::{Mutex, MutexGuard, Once};

use farside::raw::{Hints, Runtime};

use crate::abi::*;
use crate::argument::{Integer, Out};
use crate::error::{Result, ensure, error};
use crate::handle::{Handle, handle};
use crate::lock;

pub type Entries = Vec<(Vec<u8>, Vec<u8>)>;

handle!(Info => Mutex<Entries>, INFO_NULL, ERR_INFO, "info object");

impl Info {
    /// A new info object with `entries`.
    pub fn of(
        entries: impl IntoIterator<Item = (impl Into<Vec<u8>>, impl Into<Vec<u8>>)>,
    ) -> Result<Self> {
        Self::new(Mutex::new(
            entries.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
        ))
    }

    /// The keys and values, locked.
    pub fn entries<'call>(self) -> Result<MutexGuard<'call, Entries>> {
        if self == INFO_ENV {
            define();
        }
        Ok(lock(self.get()?))
    }

    fn entries_to_change<'call>(self) -> Result<MutexGuard<'call, Entries>> {
        ensure!(
            self != INFO_ENV,
            ERR_INFO,
            "MPI_INFO_ENV cannot be changed; change a copy from MPI_Info_dup"
        );
        self.entries()
    }

    /// The entries as hints. `MPI_INFO_NULL` has none.
    pub fn hints(self) -> Result<Hints> {
        if self == INFO_NULL {
            return Ok(Hints::new());
        }
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes.trim_ascii()).into_owned();
        Ok(self.entries()?.iter().map(|(key, value)| (text(key), text(value))).collect())
    }

    fn value(self, key: &CStr) -> Result<Option<Vec<u8>>> {
        let entries = self.entries()?;
        Ok(position(&entries, key)?.map(|at| entries[at].1.clone()))
    }
}

/// Fills `MPI_INFO_ENV`, at `MPI_Init` or an earlier use. It never changes after that.
pub fn define() {
    static DEFINE: Once = Once::new();
    DEFINE.call_once(|| INFO_ENV.define(Mutex::new(describe_environment())));
}

fn describe_environment() -> Entries {
    let mut words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    let (host, size) = Runtime::foresee();
    let entries = [
        ("command", words.next()),
        ("argv", words.reduce(|all, word| format!("{all} {word}"))),
        ("maxprocs", size.map(|size| size.to_string())),
        ("host", Some(host)),
        ("mpi_memory_alloc_kinds", Some(farside::raw::alloc_kinds())),
        ("wdir", std::env::current_dir().ok().map(|folder| folder.display().to_string())),
    ];
    let fits = |value: &String| value.len() < MAX_INFO_VAL as usize;
    entries
        .into_iter()
        .filter_map(|(key, value)| Some((key.into(), value.filter(fits)?.into())))
        .collect()
}

fn position(entries: &Entries, key: &CStr) -> Result<Option<usize>> {
    let length = key.count_bytes();
    ensure!(
        (1..MAX_INFO_KEY as usize).contains(&length),
        ERR_INFO_KEY,
        "the key has {length} characters, but must have 1 to {}",
        MAX_INFO_KEY - 1
    );
    Ok(entries.iter().position(|(known, _)| known == key.to_bytes()))
}

pub fn create(info: Out<Info>) -> Result {
    info.give(Info::new(Mutex::default())?)
}

pub fn create_env(_argc: c_int, _argv: *mut *mut c_char, info: Out<Info>) -> Result {
    dup(INFO_ENV, info)
}

pub fn dup(info: Info, copy: Out<Info>) -> Result {
    copy.give(Info::of(info.entries()?.clone())?)
}

pub fn free(info: Out<Info>) -> Result {
    drop(info.get().entries_to_change()?);
    info.get().remove()?;
    info.give(INFO_NULL)
}

pub fn set(info: Info, key: &CStr, value: &CStr) -> Result {
    let mut entries = info.entries_to_change()?;
    let (value, length) = (value.to_bytes().into(), value.count_bytes());
    ensure!(
        length <= MAX_INFO_VAL as usize,
        ERR_INFO_VALUE,
        "the value has {length} characters, but MPI_MAX_INFO_VAL is {MAX_INFO_VAL}"
    );
    match position(&entries, key)? {
        Some(at) => entries[at].1 = value,
        None => entries.push((key.to_bytes().into(), value)),
    }
    Ok(())
}

pub fn delete(info: Info, key: &CStr) -> Result {
    let mut entries = info.entries_to_change()?;
    let at = position(&entries, key)?
        .ok_or_else(|| error!(ERR_INFO_NOKEY, "the info object has no key {key:?}"))?;
    entries.remove(at);
    Ok(())
}

pub unsafe fn get(
    info: Info,
    key: &CStr,
    length: c_int,
    value: Out<c_char>,
    flag: Out<c_int>,
) -> Result {
    length.natural(ERR_ARG, "valuelen")?;
    let found = info.value(key)?;
    if let Some(text) = &found {
        // SAFETY: the caller's promise; the length does not count the terminator.
        unsafe { value.set_string(text, length.saturating_add(1)) };
    }
    flag.give(found.is_some())
}

pub unsafe fn get_string(
    info: Info,
    key: &CStr,
    capacity: Out<c_int>,
    value: Option<Out<c_char>>,
    flag: Out<c_int>,
) -> Result {
    let room = capacity.get().natural(ERR_ARG, "buflen")?;
    ensure!(room == 0 || value.is_some(), ERR_ARG, "value is a null pointer, but buflen is {room}");
    let found = info.value(key)?;
    if let Some(text) = &found {
        if let Some(value) = value {
            // SAFETY: the caller's promise.
            unsafe { value.set_string(text, capacity.get()) };
        }
        capacity.set(text.len() as c_int + 1);
    }
    flag.give(found.is_some())
}

pub fn get_valuelen(info: Info, key: &CStr, length: Out<c_int>, flag: Out<c_int>) -> Result {
    let found = info.value(key)?;
    if let Some(text) = &found {
        length.set(text.len() as c_int);
    }
    flag.give(found.is_some())
}

pub fn get_nkeys(info: Info, count: Out<c_int>) -> Result {
    count.give(info.entries()?.len() as c_int)
}

pub unsafe fn get_nthkey(info: Info, n: c_int, key: Out<c_char>) -> Result {
    let entries = info.entries()?;
    let at = n.natural(ERR_ARG, "n")?;
    ensure!(
        at < entries.len(),
        ERR_ARG,
        "n is {n}, but the info object has {} keys",
        entries.len()
    );
    // SAFETY: the caller's promise.
    unsafe { key.set_string(&entries[at].0, MAX_INFO_KEY) };
    Ok(())
}
