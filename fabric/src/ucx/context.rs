//! A UCX context, and the settings that Farside gives it.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::ptr::null_mut;

use farside_ucx_sys as sys;

use super::Device;
use super::library::Ucp;
use crate::topology::Kind;
use crate::{Error, Result};

/// UCX variables, without their `UCX_`. Those of one group belong together, and are all left
/// alone if the user has set any.
type Defaults = [&'static [(&'static str, &'static str)]];

/// A cache would go on using pages that the program has freed, unless UCX saw every unmapping. So the
/// user's values do not count here.
const NO_CACHE: &[(&str, &str)] = &[("RCACHE_ENABLE", "n"), ("IB_REG_METHODS", "direct")];

/// Nor here: a read must take the connection of the writes before it, and a fence must not wait.
const IN_ORDER: &[(&str, &str)] =
    &[("MAX_RMA_RAILS", "1"), ("MAX_RNDV_RAILS", "1"), ("FENCE_MODE", "weak")];

const ON_EVERY_NIC: &Defaults = &[
    // `suggest` tries names that some releases lack.
    &[("WARN_INVALID_CONFIG", "n")],
    // A worker that no endpoint uses yet must still hear its first message at once.
    &[("ADAPTIVE_PROGRESS", "n")],
];

const ON_SOCKETS: &Defaults = &[
    // A blocking connect to an address that nobody answers would stop the rail for minutes.
    &[("TCP_CONN_NB", "y")],
    // Each segment costs a system call, and the default is 8 KiB. This holds 512 and a header.
    &[("TCP_TX_SEG_SIZE", "516k"), ("TCP_RX_SEG_SIZE", "516k")],
];

/// Owns a `ucp_context_h`.
pub(super) struct Context {
    pub ucp: &'static Ucp,
    pub handle: sys::ucp_context_h,
}

impl Context {
    /// A context over every NIC that the user's settings allow.
    pub fn survey(ucp: &'static Ucp) -> Result<Self> {
        let config = Config::read(ucp)?;
        config.suggest(ON_EVERY_NIC);
        config.impose(NO_CACHE);
        config.suggest(&[&[("TLS", "ib,tcp")]]);
        config.init(sys::UCP_FEATURE_AM, 1)
    }

    /// A context that can use `device` and nothing else.
    pub fn for_device(ucp: &'static Ucp, device: &Device) -> Result<Self> {
        let config = Config::read(ucp)?;
        config.suggest(ON_EVERY_NIC);
        config.impose(NO_CACHE);
        config.set("NET_DEVICES", &device.name)?;
        // UCX takes hosts that share a kernel for one, and would join them by shared memory.
        config.set("SHM_DEVICES", "")?;
        let mut features = sys::UCP_FEATURE_RMA | sys::UCP_FEATURE_WAKEUP;
        if device.nic.kind == Kind::Rdma {
            features |= sys::UCP_FEATURE_AM;
            config.suggest(&[&[("TLS", "ib")]]);
            config.impose(IN_ORDER);
            // The engine counts on NIC atomics being the NIC's, for every peer.
            config.set("ATOMIC_MODE", "device")?;
        } else {
            config.suggest(ON_SOCKETS);
            config.set("TLS", "tcp")?;
            // A rendezvous would need the handshake that tagged messages are there to avoid.
            config.set("RNDV_THRESH", "inf")?;
            features |= sys::UCP_FEATURE_TAG;
        }
        if device.limits.atomics {
            features |= sys::UCP_FEATURE_AMO32 | sys::UCP_FEATURE_AMO64;
        }
        // UCX rates tcp, like `rc`, for 256 endpoints, and here it has nothing else to choose.
        config.init(features, if device.nic.kind == Kind::Rdma { device.peers } else { 1 })
    }

    /// What `ucx_info -p` prints for this context.
    pub fn description(&self) -> String {
        let (mut text, mut len) = (null_mut(), 0);
        // SAFETY: the stream is used only while it is open, and closing it leaves in `text` a
        // string from `malloc`.
        unsafe {
            let stream = libc::open_memstream(&mut text, &mut len);
            if stream.is_null() {
                return String::new();
            }
            self.ucp.ucp_context_print_info(self.handle, stream.cast());
            libc::fclose(stream);
            let description = CStr::from_ptr(text).to_string_lossy().into_owned();
            libc::free(text.cast());
            description
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the worker that owns this context has destroyed all that was made from it.
        unsafe { self.ucp.ucp_cleanup(self.handle) }
    }
}

/// Owns a `ucp_config_t`.
struct Config {
    ucp: &'static Ucp,
    handle: *mut sys::ucp_config_t,
}

impl Config {
    fn read(ucp: &'static Ucp) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: null asks for the default prefix and for no file.
        let status = unsafe { ucp.ucp_config_read(null_mut(), null_mut(), &mut handle) };
        ucp.check(status, Error::Setting, "read the UCX_ variables")?;
        Ok(Self { ucp, handle })
    }

    fn set(&self, name: &str, value: &str) -> Result<()> {
        let status = match (CString::new(name), CString::new(value)) {
            // SAFETY: the handle is live, and UCX copies both strings.
            (Ok(name), Ok(value)) => unsafe {
                self.ucp.ucp_config_modify(self.handle, name.as_ptr(), value.as_ptr())
            },
            _ => sys::UCS_ERR_INVALID_PARAM,
        };
        self.ucp.check(status, Error::Unavailable, format_args!("set UCX_{name}={value}"))
    }

    fn suggest(&self, defaults: &Defaults) {
        let is_set = |(name, _): &(&str, &str)| std::env::var_os(format!("UCX_{name}")).is_some();
        let wanted = defaults.iter().filter(|group| !group.iter().any(is_set));
        wanted.for_each(|group| self.impose(group));
    }

    fn impose(&self, variables: &[(&str, &str)]) {
        for (name, value) in variables {
            // Releases differ in whether a transport's variable takes its prefix here. Each
            // passes over a name that it does not know.
            let short = name.strip_prefix("TCP_").or(name.strip_prefix("IB_"));
            for name in short.into_iter().chain([*name]) {
                if let Err(error) = self.set(name, value) {
                    tracing::debug!("{error}");
                }
            }
        }
    }

    /// For more than 256 `peers`, UCX prefers a transport with no connection for each, such as `dc_mlx5`.
    fn init(self, features: sys::ucp_feature, peers: usize) -> Result<Context> {
        let ucp = self.ucp;
        let params = sys::ucp_params {
            field_mask: (sys::UCP_PARAM_FIELD_FEATURES | sys::UCP_PARAM_FIELD_ESTIMATED_NUM_EPS)
                .into(),
            estimated_num_eps: peers,
            features: features.into(),
            ..Default::default()
        };
        let (major, minor, mut handle) = (sys::UCP_API_MAJOR, sys::UCP_API_MINOR, null_mut());
        // SAFETY: the mask names only fields that are set, and the configuration is live.
        let status =
            unsafe { ucp.ucp_init_version(major, minor, &params, self.handle, &mut handle) };
        ucp.check(status, Error::Unavailable, "start (UCX_LOG_LEVEL=warn says why)")?;
        Ok(Context { ucp, handle })
    }
}

impl Drop for Config {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and a context keeps no pointer into its configuration.
        unsafe { self.ucp.ucp_config_release(self.handle) }
    }
}
