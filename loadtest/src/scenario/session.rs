//! The steps that scenarios share: connect, warm up, measure, drain, and read back.

use std::future::pending;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Disturbance;
use super::meter::Meter;
use crate::tally::Tally;
use crate::{Figure, Outcome, Plan, Subscriber, System, Unfinished, Writer, report};

/// More handshakes at once would overflow the server's socket, and measure the retry timers.
const CONNECTING_AT_ONCE: usize = 200;
const CONNECT_WITHIN: Duration = Duration::from_secs(60);

/// The tasks that write and read. They end with it.
#[derive(Default)]
pub(super) struct Crew(JoinSet<Result<()>>);

impl Crew {
    pub fn spawn(&mut self, task: impl Future<Output = Result<()>> + 'static) {
        self.0.spawn_local(task);
    }

    /// Does `work`, unless a task fails first.
    pub async fn during<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let failure = async {
            while let Some(ended) = self.0.join_next().await {
                ended??;
            }
            pending().await
        };
        tokio::select! {
            biased;
            failure = failure => failure,
            done = work => done,
        }
    }

    /// Waits until the tally has counted `expected`, for as long as it moves.
    pub async fn reach(&mut self, tally: &Tally, expected: u64, patience: Duration) -> Result<()> {
        let start = Instant::now();
        self.during(async {
            while tally.count() < expected {
                let missing = expected - tally.count();
                ensure!(
                    tally.last_counted().max(start).elapsed() < patience,
                    "{missing} of {expected} entries are missing, and none has come for {patience:?}"
                );
                sleep(Duration::from_millis(2)).await;
            }
            Ok(())
        })
        .await
    }
}

pub(super) struct Session<'a> {
    pub plan: &'a Plan,
    pub system: &'a dyn System,
    pub progress: &'a ProgressBar,
    pub tally: Rc<Tally>,
    pub crew: Crew,
    disturbance: Option<Disturbance<'a>>,
    /// What the disturbance measured.
    disturbed: Vec<Figure>,
}

impl<'a> Session<'a> {
    pub async fn open(
        plan: &'a Plan,
        system: &'a dyn System,
        progress: &'a ProgressBar,
        disturbance: Option<Disturbance<'a>>,
    ) -> Result<Self> {
        progress.set_message("creating threads");
        system.create(plan).await.context("cannot create the threads")?;
        let (tally, crew) = (Tally::new(plan.threads), Crew::default());
        Ok(Self { plan, system, progress, tally, crew, disturbance, disturbed: Vec::new() })
    }

    pub async fn writers(&self) -> Result<Vec<Box<dyn Writer>>> {
        let connect = |_| async { timeout(CONNECT_WITHIN, self.system.writer()).await? };
        let writers = stream::iter(0..self.plan.writers()).map(connect).buffered(CONNECTING_AT_ONCE);
        writers.try_collect().await.context("cannot connect a writer")
    }

    /// Connects this many subscribers, laid out as [`Plan`] says.
    pub async fn subscribe(&mut self, subscribers: u32) -> Result<()> {
        let (plan, system, tally) = (self.plan, self.system, &self.tally);
        let connect = |connection| async move {
            let numbers = (connection..subscribers).step_by(plan.connections as usize);
            let subscribers = numbers.map(|number| Subscriber::new(number % plan.threads, tally.clone())).collect();
            timeout(CONNECT_WITHIN, system.reader(subscribers)).await?
        };
        let mut readers = stream::iter(0..plan.connections).map(connect).buffer_unordered(CONNECTING_AT_ONCE);
        self.progress.set_message("connecting");
        while let Some(readings) = readers.next().await {
            readings.context("cannot connect a subscriber")?.into_iter().for_each(|reading| self.crew.spawn(reading));
        }
        Ok(())
    }

    /// Lets the load warm up, measures it for the plan's time or the disturbance's, and stops the writers.
    pub async fn measure(&mut self) -> Result<Meter> {
        let (plan, system, progress, tally) = (self.plan, self.system, self.progress, &self.tally);
        progress.set_message("warming up");
        let disturbance = self.disturbance.take();
        self.crew.during(sleep(plan.warm_up()).map(Ok)).await?;
        let mut meter = Meter::start(plan, tally, system.usage());
        let measure = async {
            let (mut disturbance, mut disturbed) = (disturbance, Vec::new());
            while meter.elapsed() < plan.duration || disturbance.is_some() {
                let pause = Meter::interval(plan);
                match &mut disturbance {
                    None => sleep(pause).await,
                    Some(running) => {
                        if let Ok(figures) = timeout(pause, running).await {
                            (disturbance, disturbed) = (None, figures?);
                        }
                    }
                }
                report::show_sample(progress, meter.sample(tally, system.usage()), plan, disturbance.is_some());
                if tally.last_counted().elapsed() > plan.patience + plan.warm_up() && meter.elapsed() > plan.patience {
                    bail!("nothing has come for {:?}", plan.patience);
                }
            }
            Ok(disturbed)
        };
        self.disturbed = match self.crew.during(measure).await {
            Ok(disturbed) => disturbed,
            Err(error) => {
                return Err(error.context(Unfinished(meter.finish(plan, system.profile(), tally, Vec::new()))));
            }
        };
        self.tally.stop();
        Ok(meter)
    }

    /// Waits until the tally has counted everything that was sent, once for each of this many subscribers.
    pub async fn drain(&mut self, subscribers: u32) -> Result<()> {
        self.progress.set_message("waiting for the last entries");
        let expected = (0..subscribers).map(|number| u64::from(self.tally.sent(number % self.plan.threads))).sum();
        self.crew.reach(&self.tally, expected, self.plan.patience).await
    }

    /// Reads every thread again from its start, on new connections. Returns how many entries that checked.
    pub async fn read_back(&mut self) -> Result<u64> {
        let plan = Plan { connections: self.plan.writers(), ..self.plan.clone() };
        let mut again = Session {
            plan: &plan,
            system: self.system,
            progress: self.progress,
            tally: self.tally.for_reading_back(),
            crew: Crew::default(),
            disturbance: None,
            disturbed: Vec::new(),
        };
        again.subscribe(plan.threads).await?;
        again.drain(plan.threads).await.context("reading back what was acknowledged")?;
        Ok(again.tally.count())
    }

    /// Ends a run whose subscribers were live. After a disturbance, what they saw must also be what is stored.
    pub async fn finish_live(mut self, meter: Meter) -> Result<Outcome> {
        self.drain(self.plan.subscribers()).await?;
        if !self.disturbed.is_empty() {
            self.read_back().await?;
        }
        let figure = Figure::new("delivered", meter.per_second(), "deliveries/s");
        Ok(self.finish(meter, figure))
    }

    pub fn finish(mut self, meter: Meter, headline: Figure) -> Outcome {
        self.disturbed.insert(0, headline);
        meter.finish(self.plan, self.system.profile(), &self.tally, self.disturbed)
    }
}
