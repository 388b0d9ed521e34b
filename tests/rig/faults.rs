//! What can befall one node of three, and how it is put right.

use std::time::Duration;

use rustix::process::Signal;

use super::Cluster;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    Stop,
    /// It takes a node on a test disk.
    PowerLoss,
    Freeze,
    Isolate,
    /// It hears the others, and they do not hear it.
    Mute,
    /// It reaches one of the other two.
    CutOneLink,
    LossAndDelay,
}

impl Fault {
    pub fn ends_the_process(self) -> bool {
        matches!(self, Self::Kill | Self::Stop | Self::PowerLoss)
    }
}

impl Cluster {
    pub async fn inflict(&mut self, fault: Fault, victim: usize) {
        let others = [(victim + 1) % 3, (victim + 2) % 3];
        match fault {
            Fault::Kill => self.nodes[victim].kill(),
            Fault::Stop => assert!(self.nodes[victim].stop().await.success()),
            Fault::PowerLoss => self.nodes[victim].lose_power(),
            Fault::Freeze => self.nodes[victim].signal(Signal::STOP),
            Fault::Isolate => self.network.isolate(victim),
            Fault::Mute => others.into_iter().for_each(|other| self.network.cut(victim, other)),
            Fault::CutOneLink => self.network.cut(others[0], victim),
            Fault::LossAndDelay => self.network.degrade(0.1, Duration::from_millis(30)),
        }
    }

    pub async fn mend(&mut self, fault: Fault, victim: usize) {
        match fault {
            _ if fault.ends_the_process() => self.restart(victim).await,
            Fault::Freeze => self.nodes[victim].signal(Signal::CONT),
            _ => self.network.heal(),
        }
    }
}

/// A number from the environment, with which a fault test is made longer or different.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap_or_else(|_| panic!("{name} takes a number")))
}
