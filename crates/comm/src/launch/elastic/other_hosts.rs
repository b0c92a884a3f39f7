//! The master's port, and its channels to the other hosts' launchers.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::time::{Duration, Instant, UNIX_EPOCH};

use super::LOOK_EVERY;
use super::messages::{Command, Hello, Report};
use crate::elastic::{Host, MASTER};
use crate::net::{ControlChannel, Master, VERSION, describe_loss, host_name};
use crate::{Failure, Launcher, notice};

/// A host that reconnects waits this much longer than its previous channel takes to time out.
const MARGIN: Duration = Duration::from_secs(3);
const MOST_VISITORS: usize = 256;

pub(super) fn hello_of(launcher: &Launcher) -> Hello {
    let (host, hosts) = launcher.nodes.as_ref().map_or((MASTER, 1), |own| (own.index, own.count));
    let Launcher { nproc, backend, link_timeout, .. } = *launcher;
    Hello { version: VERSION.into(), name: host_name(), host, hosts, nproc, backend, link_timeout }
}

/// A connection that has not been answered yet.
struct Visitor {
    channel: ControlChannel,
    since: Instant,
    /// This end's, if the visitor is on another machine.
    address: Option<IpAddr>,
    hello: Option<Hello>,
}

struct Remote {
    channel: ControlChannel,
    name: String,
    /// The orders to halt that it has not answered yet. Until it has, its reports are out of date.
    halts: usize,
}

/// What the other hosts have to tell.
pub(super) enum HostEvent {
    Joined(Host),
    Reported(Host, Report),
    Lost(Host, Failure),
}

pub(super) struct OtherHosts {
    own: Hello,
    /// Given in a job of several hosts.
    listener: Option<TcpListener>,
    visitors: Vec<Visitor>,
    present: BTreeMap<Host, Remote>,
    /// Where other machines have reached this one, whose own name may lead to loopback here.
    outer_address: Option<IpAddr>,
    has_warned_of_stranger: bool,
}

impl OtherHosts {
    pub fn open(launcher: &Launcher, master: Option<Master>) -> Result<Self, Failure> {
        let mut hosts = Self {
            own: hello_of(launcher),
            listener: None,
            visitors: Vec::new(),
            present: BTreeMap::new(),
            outer_address: None,
            has_warned_of_stranger: false,
        };
        if let Some(master) = master.filter(|_| hosts.own.hosts > 1) {
            let listener = master
                .listen(master.port)
                .and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
            hosts.listener = Some(listener.map_err(|error| master.cannot_listen(&error))?);
            hosts.hear_itself(&master).map_err(|error| master.is_elsewhere(&error))?;
        }
        Ok(hosts)
    }

    /// A second master would train on by itself.
    fn hear_itself(&mut self, master: &Master) -> io::Result<()> {
        let token = format!("{:?}", UNIX_EPOCH.elapsed().unwrap_or_default());
        let mut channel = ControlChannel::new(master.reach(master.port)?);
        channel.send(&Hello { name: token.clone(), ..self.own.clone() })?;
        let began = Instant::now();
        while began.elapsed() < MARGIN {
            self.hear_visitors();
            let is_own =
                |own: &mut Visitor| own.hello.as_ref().is_some_and(|own| own.name == token);
            if self.visitors.extract_if(.., is_own).count() > 0 {
                return Ok(());
            }
            std::thread::sleep(LOOK_EVERY);
        }
        Err(io::Error::other("another rank 0 answers there"))
    }

    /// The number that the job has when none is missing, with the master's.
    pub fn expected(&self) -> usize {
        self.own.hosts
    }

    pub fn present(&self) -> Vec<Host> {
        self.present.keys().copied().collect()
    }

    pub fn name(&self, host: Host) -> String {
        self.present.get(&host).map_or(&self.own.name, |remote| &remote.name).clone()
    }

    /// Where the other hosts reach the master's.
    pub fn own_address(&self) -> IpAddr {
        self.outer_address.unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    /// Ignores errors, because the next read of a broken channel reports them.
    pub fn send(&mut self, host: Host, command: &Command) {
        if let Some(remote) = self.present.get_mut(&host) {
            remote.halts += usize::from(matches!(command, Command::Halt));
            let _ = remote.channel.send(command);
        }
    }

    pub fn send_to_all(&mut self, command: &Command) {
        self.present().into_iter().for_each(|host| self.send(host, command));
    }

    /// Ends a host's command, and forgets the host.
    pub fn dismiss(&mut self, host: Host, outcome: Result<(), Failure>) {
        self.send(host, &Command::End(outcome));
        self.present.remove(&host).into_iter().for_each(|remote| remote.channel.close());
    }

    pub fn look(&mut self) -> Vec<HostEvent> {
        let mut events = Vec::new();
        self.present.retain(|&host, remote| {
            loop {
                match remote.channel.receive(Duration::ZERO) {
                    Ok(None) => return true,
                    Ok(Some(Report::Halted)) => remote.halts = remote.halts.saturating_sub(1),
                    Ok(Some(_)) if remote.halts > 0 => {}
                    Ok(Some(report)) => events.push(HostEvent::Reported(host, report)),
                    Err(error) => {
                        let who = format!("host {host} ({})", remote.name);
                        events.push(HostEvent::Lost(host, describe_loss(&who, &error)));
                        return false;
                    }
                }
            }
        });
        self.hear_visitors();
        for visitor in std::mem::take(&mut self.visitors) {
            events.extend(self.answer(visitor).map(HostEvent::Joined));
        }
        events
    }

    /// Whatever is no host of a job is dropped.
    fn hear_visitors(&mut self) {
        while let Some((socket, _)) =
            self.listener.as_ref().and_then(|listener| listener.accept().ok())
        {
            let address = socket.local_addr().ok().map(|own| own.ip().to_canonical());
            let address = address.filter(|own| !own.is_loopback());
            let channel = socket
                .set_nonblocking(false)
                .and_then(|()| ControlChannel::kept_alive(socket, self.own.link_timeout));
            let channel = channel.ok().filter(|_| self.visitors.len() < MOST_VISITORS);
            self.visitors.extend(channel.map(|channel| Visitor {
                channel,
                since: Instant::now(),
                address,
                hello: None,
            }));
        }
        let patience = self.own.link_timeout.saturating_add(MARGIN);
        let mut has_stranger = false;
        self.visitors.retain_mut(|visitor| match visitor.channel.receive(Duration::ZERO) {
            Ok(hello) => {
                visitor.hello = visitor.hello.take().or(hello);
                let stays = visitor.hello.is_some() || visitor.since.elapsed() < patience;
                has_stranger |= !stays;
                stays
            }
            Err(error) => {
                has_stranger |= error.kind() == io::ErrorKind::InvalidData;
                false
            }
        });
        if has_stranger && !std::mem::replace(&mut self.has_warned_of_stranger, true) {
            let hint = "hint: if it is to be one, give it the same --min-nnodes and --min-nproc";
            notice::warn(format!("a caller at the master's port is no host of this job\n{hint}"));
        }
    }

    /// Returns the host, if it is let in. One whose number is taken waits for that channel to break.
    fn answer(&mut self, mut visitor: Visitor) -> Option<Host> {
        let is_patient = visitor.since.elapsed() < self.own.link_timeout.saturating_add(MARGIN);
        let is_ready = |hello: &Hello| !(is_patient && self.present.contains_key(&hello.host));
        let Some(hello) = visitor.hello.clone().filter(is_ready) else {
            self.visitors.push(visitor);
            return None;
        };
        if let Some(problem) = self.refusal(&hello) {
            notice::warn(format!("a host cannot join the job: {problem}"));
            let _ =
                visitor.channel.send(&Command::End(Err(Failure::new(problem).with_exit_code(2))));
            visitor.channel.close();
            return None;
        }
        self.outer_address = self.outer_address.or(visitor.address);
        self.present
            .insert(hello.host, Remote { channel: visitor.channel, name: hello.name, halts: 0 });
        self.send(hello.host, &Command::Welcome);
        Some(hello.host)
    }

    fn refusal(&self, hello: &Hello) -> Option<String> {
        let (Hello { version, name, host, hosts, nproc, backend, link_timeout }, own) =
            (hello, &self.own);
        Some(match () {
            () if *version != own.version => format!(
                "the versions differ: the master runs isotrain {VERSION}, and {name} runs {version}"
            ),
            () if (*hosts, *nproc) != (own.hosts, own.nproc) || host >= hosts => format!(
                "the master has --nnodes {} and --nproc {}, and {name} has {hosts} and {nproc}",
                own.hosts, own.nproc
            ),
            () if *backend != own.backend => {
                format!("{name} has another --backend than the master")
            }
            () if *link_timeout != own.link_timeout => {
                format!("{name} has another --link-timeout than the master")
            }
            () if *host == MASTER || self.present.contains_key(host) => format!(
                "{} has --node-rank {host} already\nhint: give each host its own --node-rank, and each job its own port",
                self.name(*host)
            ),
            () => return None,
        })
    }
}
