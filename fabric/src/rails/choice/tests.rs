//! The choice of NICs on the hwloc topologies in `fabric/tests/machines`.

use super::*;

struct Host {
    machine: Option<Machine>,
    nics: Vec<Nic>,
}

impl Host {
    /// Returns the close NICs, then the spares in brackets.
    fn choose(&self, cpus: &[usize], local_index: usize, netmap: Option<&str>) -> Result<String> {
        let seat = Seat { machine: self.machine.as_ref(), cpus, local_index };
        let netmap = netmap.map(|text| text.parse().unwrap());
        let choice = choose(&self.nics, seat, netmap.as_ref())?;
        let close = choice.close.iter().map(|&i| self.nics[i].name.clone());
        let spare = choice.spare.iter().map(|&i| format!("({})", self.nics[i].name));
        Ok(close.chain(spare).collect::<Vec<_>>().join(" "))
    }

    fn on(&self, cpus: impl IntoIterator<Item = usize>, local_index: usize) -> String {
        self.choose(&Vec::from_iter(cpus), local_index, None).unwrap()
    }

    fn mapped(&self, netmap: &str, local_index: usize) -> Result<String> {
        self.choose(&[0], local_index, Some(netmap))
    }
}

fn card(name: &str, kind: Kind, bus: u8, gigabits: u64, subnet: &str) -> Nic {
    let pci = Some(format!("0000:{bus:02x}:00.0"));
    Nic { kind, pci, speed: Some(gigabits * 1000), ..software(name, subnet) }
}

fn software(name: &str, subnet: &str) -> Nic {
    let kind = if name == "lo" { Kind::Loopback } else { Kind::Virtual };
    Nic {
        name: name.into(),
        kind,
        up: true,
        pci: None,
        speed: None,
        ip: None,
        subnet: subnet.into(),
    }
}

/// Cpus 0-1 and 4-5 are on the first socket, 2-3 and 6-7 on the second.
fn two_sockets() -> Host {
    Host {
        machine: Machine::from_xml(include_str!("../../../tests/machines/two-sockets.xml")).ok(),
        nics: vec![
            card("eno1", Kind::Card, 0x01, 1, "management"),
            card("mlx5_0", Kind::Rdma, 0x3b, 100, "ib"),
            card("mlx5_1", Kind::Rdma, 0xd8, 100, "ib"),
            software("lo", "loopback"),
        ],
    }
}

/// Domain N has cpus 2N and 2N + 1, and `cxiN`.
fn four_domains() -> Host {
    let nic = |n: u8| card(&format!("cxi{n}"), Kind::Rdma, 0x01 + 0x40 * n, 200, "");
    Host {
        machine: Machine::from_xml(include_str!("../../../tests/machines/four-domains.xml")).ok(),
        nics: (0..4).map(nic).collect(),
    }
}

/// Two sockets of four domains. Domain N has cpu N, and each odd one a PCI switch with two NICs.
fn eight_nics() -> Host {
    let buses = [0x13, 0x14, 0x43, 0x44, 0x83, 0x84, 0xc3, 0xc4];
    let nic = |(n, bus)| card(&format!("ib{n}"), Kind::Rdma, bus, 200, "ib");
    Host {
        machine: Machine::from_xml(include_str!("../../../tests/machines/pci-switches.xml")).ok(),
        nics: buses.into_iter().enumerate().map(nic).collect(),
    }
}

#[test]
fn a_bound_rank_uses_the_nics_of_its_own_socket_or_domain() {
    assert_eq!(two_sockets().on([1, 5], 1), "mlx5_0 (eno1)");
    assert_eq!(two_sockets().on([2, 6], 2), "mlx5_1 (eno1)");
    let host = four_domains();
    for cpu in 0..8 {
        assert_eq!(host.on([cpu], cpu), format!("cxi{}", cpu / 2));
    }
    assert_eq!(eight_nics().on([5], 0), "ib4 ib5");
}

#[test]
fn a_rank_that_spans_domains_uses_the_nics_of_each() {
    assert_eq!(two_sockets().on(0..8, 0), "mlx5_0 mlx5_1 (eno1)");
    assert_eq!(four_domains().on(0..8, 0), "cxi0 cxi1 cxi2 cxi3");
    assert_eq!(four_domains().on(3..6, 0), "cxi1 cxi2");
    assert_eq!(eight_nics().on(0..8, 0), "ib0 ib1 ib2 ib3 ib4 ib5 ib6 ib7");
}

#[test]
fn a_rank_with_no_close_nic_uses_all_of_the_next_nearest() {
    assert_eq!(eight_nics().on([0], 0), "ib0 ib1 ib2 ib3");
    assert_eq!(eight_nics().on([6], 0), "ib4 ib5 ib6 ib7");
    let mut host = four_domains();
    host.nics[1].up = false;
    assert_eq!(host.on([2], 0), "cxi0 cxi2 cxi3");
}

#[test]
fn ranks_that_share_nics_start_on_different_ones() {
    assert_eq!(eight_nics().on([3], 6), "ib2 ib3");
    assert_eq!(eight_nics().on([3], 7), "ib3 ib2");
    assert_eq!(four_domains().on(0..8, 6), "cxi2 cxi3 cxi0 cxi1");
}

#[test]
fn a_far_rdma_device_beats_a_close_ethernet_card() {
    let mut host = two_sockets();
    host.nics[0].speed = Some(400_000);
    host.nics[1].up = false;
    assert_eq!(host.on([0], 0), "mlx5_1 (eno1)");
}

#[test]
fn a_management_network_is_only_a_spare() {
    let mut host = two_sockets();
    host.nics = vec![
        software("docker0", "containers"),
        card("eno1", Kind::Card, 0x01, 1, "management"),
        card("ens2", Kind::Card, 0xd8, 10, "data"),
    ];
    assert_eq!(host.on([0], 0), "ens2 (eno1) (docker0)");
    host.nics[1].speed = Some(2500);
    assert_eq!(host.on(0..8, 0), "eno1 ens2 (docker0)");
}

#[test]
fn each_other_network_gets_its_nearest_nic_as_a_spare() {
    let mut host = eight_nics();
    for (n, nic) in host.nics.iter_mut().enumerate() {
        nic.subnet = format!("plane{}", n % 4);
    }
    assert_eq!(host.on([5], 0), "ib4 ib5 (ib6) (ib7)");
}

#[test]
fn rails_and_spares_are_bounded() {
    let nics = (0..20).map(|n| software(&format!("v{n}"), &n.to_string()));
    let mut host = Host { machine: None, nics: nics.collect() };
    assert_eq!(host.on([], 0).split(' ').count(), MAX_RAILS);
    host.nics[7].kind = Kind::Card;
    assert_eq!(host.on([], 0), "v7 (v0) (v1) (v2) (v3)");
}

#[test]
fn loopback_serves_only_when_alone_or_named() {
    let mut host = Host { machine: None, nics: vec![software("v0", "a"), software("lo", "b")] };
    assert_eq!(host.on([], 0), "v0");
    assert_eq!(host.mapped("lo", 0).unwrap(), "lo");
    host.nics[0].up = false;
    assert_eq!(host.on([], 0), "lo");
    host.nics[1].up = false;
    assert!(matches!(host.choose(&[], 0, None), Err(Error::Unavailable(_))));
}

#[test]
fn a_netmap_deals_nics_out_and_keeps_its_other_networks_as_spares() {
    let host = two_sockets();
    let dealt = [0, 1, 2].map(|rank| host.mapped("mlx5_1,1", rank).unwrap());
    assert_eq!(dealt, ["mlx5_1", "mlx5_0", "mlx5_1"]);
    assert_eq!(host.mapped("2+mlx5_0:1+mlx5_1", 1).unwrap(), "mlx5_1 mlx5_0");
    assert_eq!(host.mapped("eno1,mlx5_1", 0).unwrap(), "eno1 (mlx5_1)");
}

#[test]
fn an_unknown_nic_is_an_error_that_lists_the_others() {
    let mut host = two_sockets();
    host.nics[1].up = false;
    for (netmap, problem) in [
        ("eno1,eth9", "\"eth9\", which is not a usable NIC"),
        ("4", "\"4\", which is not a usable NIC"),
        ("mlx5_0", "\"mlx5_0\", which is down"),
    ] {
        let error = host.mapped(netmap, 0).unwrap_err().to_string();
        assert!(error.contains(problem), "{error}");
        assert!(error.ends_with("eno1 (0), mlx5_1 (2), lo (3)"), "{error}");
    }
}

#[test]
fn hwloc_is_needed_only_to_choose_between_cards_of_one_kind() {
    let nics = two_sockets().nics;
    assert!(depends_on_seat(&nics));
    assert!(!depends_on_seat(&nics[..2]));
    assert!(!depends_on_seat(&[software("v0", "a"), software("v1", "b")]));
}

#[test]
fn cores_hold_only_the_cpus_that_are_allowed() {
    let machine = two_sockets().machine.unwrap();
    assert_eq!(machine.cores(&[0, 2, 3, 4, 7]), [vec![0, 4], vec![2], vec![3, 7]]);
}
