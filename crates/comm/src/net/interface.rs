//! The network interface on which hosts exchange data.

use std::net::IpAddr;

const FOR_GLOO: &str = "GLOO_SOCKET_IFNAME";
const FOR_NCCL: &str = "NCCL_SOCKET_IFNAME";

/// The interface that the user has named for Gloo, or else the one that has `address`.
fn in_use(address: IpAddr) -> Option<if_addrs::Interface> {
    let names = std::env::var(FOR_GLOO).unwrap_or_default();
    let named = names.split(',').next().filter(|name| !name.is_empty());
    let mut interfaces = if_addrs::get_if_addrs().ok()?;
    interfaces.retain(|own| named.map_or(own.ip() == address, |name| own.name == name));
    interfaces.into_iter().min_by_key(|own| own.ip().is_ipv6())
}

/// Where Gloo listens, if it is given `address`.
pub(super) fn address_in_use(address: IpAddr) -> IpAddr {
    in_use(address).map_or(address, |interface| interface.ip())
}

/// Has NCCL use Gloo's interface, unless the user has named one for it. Left alone, it takes the
/// first that it finds, which may not lead to the other hosts.
#[allow(unsafe_code)]
pub(super) fn pass_on_to_nccl(address: IpAddr) {
    if let Some(interface) = in_use(address).filter(|_| std::env::var_os(FOR_NCCL).is_none()) {
        // SAFETY: NCCL can be told in no other way. A rank calls this as it joins its job, before
        // it starts Gloo, a loader or a device. Rust's threads lock the environment to read it,
        // Python's read a copy, and the store's server only waits on sockets by now.
        unsafe { std::env::set_var(FOR_NCCL, format!("={}", interface.name)) };
    }
}
