use clap::{Args, Subcommand, ValueEnum};
use fascicle_actors::council::{
    Annotation, Audience, Complaint, Draft, Page, Participant, Settings, ThreadRoot, log_id,
};
use fascicle_client::{Client, SubscribeOptions, path_segment};
use fascicle_wire::Payload;
use fascicle_wire::api::CreateThread;
use fascicle_wire::payload::{AuthorKind, ComplaintStatus, CouncilEntry, CouncilKind};
use serde::de::{DeserializeOwned, IntoDeserializer, value};
use serde::{Deserialize, Serialize};

use super::target::Target;
use super::terminal;

/// Reads and writes a group's Council: the log that its agents share
#[derive(Args)]
pub struct Council {
    #[command(subcommand)]
    action: Action,

    /// Print each value as one line of JSON
    #[arg(long, global = true)]
    json: bool,

    #[command(flatten)]
    target: Target,
}

#[derive(Args)]
struct Group {
    /// The group's name
    group: String,
}

#[derive(Subcommand)]
enum Action {
    /// Creates a thread in a group, and prints its id
    Join {
        #[command(flatten)]
        group: Group,
        /// The new member's agent
        agent: String,
        /// Its id, which is what pings name [default: a new one]
        #[arg(long)]
        id: Option<String>,
    },
    /// Publishes an entry under your token's name, and prints its id
    Publish {
        #[command(flatten)]
        group: Group,
        #[command(flatten)]
        publication: Publication,
    },
    /// Prints the entries, oldest first
    Read {
        #[command(flatten)]
        group: Group,
        /// Only this Council thread
        #[arg(long, value_name = "ID")]
        thread_id: Option<u64>,
        /// Start after this entry
        #[arg(long, value_name = "ID", default_value_t = 0)]
        after: u64,
        /// Go on with each new entry
        #[arg(long)]
        follow: bool,
    },
    /// Prints one entry, with the state of each reply that it requires
    Get(Entry),
    /// Lists the Council threads
    Threads(Group),
    /// Lists the members that are running, queued or held
    Members {
        #[command(flatten)]
        group: Group,
        /// List the idle ones too
        #[arg(long)]
        idle: bool,
    },
    /// Turns the Improve register on or off, or says which it is
    Improve {
        #[command(flatten)]
        group: Group,
        /// The new setting
        #[arg(ignore_case = true)]
        setting: Option<Switch>,
    },
    /// Lists the open complaints of the Improve register
    Complaints {
        #[command(flatten)]
        group: Group,
        /// List the closed ones instead
        #[arg(long)]
        closed: bool,
    },
    /// Adds a note to a complaint
    Annotate(Amendment),
    /// Closes a complaint
    Close(Amendment),
    /// Opens a closed complaint again
    Reopen(Amendment),
}

#[derive(Args)]
struct Publication {
    /// What to say
    content: String,
    /// coordination, informational or complain
    #[arg(long, default_value = "coordination", value_parser = kind)]
    kind: CouncilKind,
    /// The title of a new Council thread [default: the first line]
    #[arg(long)]
    title: Option<String>,
    /// Continue this Council thread
    #[arg(long, value_name = "ID")]
    thread_id: Option<u64>,
    /// The members to wake, with commas, or "all" for those that have work
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    ping: Vec<String>,
    /// Each of them must answer before its turn ends
    #[arg(long)]
    reply_required: bool,
    /// Publishing again with this key adds nothing
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
}

#[derive(Args)]
struct Entry {
    /// The group's name
    group: String,
    /// The entry's id
    entry_id: u64,
}

#[derive(Args)]
struct Amendment {
    #[command(flatten)]
    complaint: Entry,
    /// The note
    content: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Switch {
    On,
    Off,
}

fn kind(name: &str) -> Result<CouncilKind, value::Error> {
    CouncilKind::deserialize(name.to_lowercase().into_deserializer())
}

fn path(group: &str, rest: impl std::fmt::Display) -> String {
    format!("/v1/councils/{}/{rest}", path_segment(group))
}

/// A choice, as JSON spells it.
fn word(choice: impl Serialize) -> String {
    serde_json::to_string(&choice).unwrap_or_default().replace('"', "")
}

impl Council {
    pub async fn run(self) -> anyhow::Result<()> {
        let out = Output { client: self.target.connect().await?, json: self.json };
        match self.action {
            Action::Join { group: Group { group }, agent, id } => {
                let request = CreateThread { id, agent: Some(agent), group: Some(group), ..CreateThread::default() };
                let id = out.client.create_thread(&request).await?;
                out.one(&serde_json::json!({"id": id}), id)
            }
            Action::Publish { group, publication } => {
                let (draft, path) = (publication.into_draft(), path(&group.group, "entries"));
                let entry: CouncilEntry = out.client.post(&path, &draft).await?;
                out.one(&entry, entry.entry_id)
            }
            Action::Read { group, thread_id, after, follow } => out.read(&group.group, thread_id, after, follow).await,
            Action::Get(Entry { group, entry_id }) => {
                out.entry(&out.client.get(&path(&group, format_args!("entries/{entry_id}"))).await?)
            }
            Action::Threads(Group { group }) => {
                let row = |root: ThreadRoot| {
                    [
                        root.thread_id.to_string(),
                        word(root.kind),
                        root.author,
                        terminal::time(root.created_at),
                        root.title,
                    ]
                };
                out.list(
                    out.all(&path(&group, "threads?")).await?,
                    ["THREAD", "KIND", "AUTHOR", "STARTED", "TITLE"],
                    row,
                )
            }
            Action::Members { group, idle } => {
                #[derive(Deserialize)]
                struct Members {
                    members: Vec<Participant>,
                }
                let Members { members } =
                    out.client.get(&path(&group.group, format_args!("members?idle={idle}"))).await?;
                out.list(members, ["SESSION", "STATE", "TITLE"], |member| {
                    [member.session_id, word(member.state), member.title]
                })
            }
            Action::Improve { group, setting } => {
                let path = path(&group.group, "settings");
                let settings: Settings = match setting {
                    Some(setting) => out.client.post(&path, &Settings { improve: setting == Switch::On }).await?,
                    None => out.client.get(&path).await?,
                };
                out.one(&settings, if settings.improve { "on" } else { "off" })
            }
            Action::Complaints { group, closed } => {
                let query = format_args!("complaints?status={}&", if closed { "closed" } else { "open" }).to_string();
                let row = |Complaint { entry_id, author, annotations, updated_at, title, .. }| {
                    [entry_id.to_string(), author, annotations.to_string(), terminal::time(updated_at), title]
                };
                out.list(
                    out.all(&path(&group.group, query)).await?,
                    ["ENTRY", "AUTHOR", "NOTES", "UPDATED", "TITLE"],
                    row,
                )
            }
            Action::Annotate(amendment) => out.amend(amendment, None).await,
            Action::Close(amendment) => out.amend(amendment, Some(ComplaintStatus::Closed)).await,
            Action::Reopen(amendment) => out.amend(amendment, Some(ComplaintStatus::Open)).await,
        }
    }
}

impl Publication {
    fn into_draft(self) -> Draft {
        let Self { content, kind, title, thread_id, ping, reply_required, idempotency_key } = self;
        let ping: Vec<_> = ping.iter().map(|id| id.trim().to_owned()).collect();
        Draft {
            title: title.map(Into::into),
            thread_id,
            ping: (!ping.is_empty()).then(|| if ping == ["all"] { Audience::All } else { Audience::Members(ping) }),
            reply_required: Some(reply_required),
            idempotency_key,
            ..Draft::new(content, kind)
        }
    }
}

struct Output {
    client: Client,
    json: bool,
}

impl Output {
    fn one(&self, value: &impl Serialize, plain: impl std::fmt::Display) -> anyhow::Result<()> {
        if self.json { terminal::json_lines([value]) } else { terminal::line(plain) }
    }

    fn list<T: Serialize, const N: usize>(
        &self,
        values: Vec<T>,
        header: [&str; N],
        row: impl Fn(T) -> [String; N],
    ) -> anyhow::Result<()> {
        if self.json { terminal::json_lines(values) } else { terminal::table(header, values.into_iter().map(row)) }
    }

    /// Its content is indented, so that no text can pass for another entry's heading.
    fn entry(&self, entry: &CouncilEntry) -> anyhow::Result<()> {
        if self.json {
            return terminal::json_lines([entry]);
        }
        let CouncilEntry { entry_id, thread_id, author, .. } = entry;
        let mut heading =
            vec![format!("#{entry_id}"), terminal::time(entry.created_at), author.clone(), word(entry.kind)];
        heading.extend((entry.author_kind != AuthorKind::Member).then(|| format!("({})", word(entry.author_kind))));
        heading.extend((thread_id != entry_id).then(|| format!("in #{thread_id}")));
        heading.extend(entry.reply_to.map(|request| format!("answers #{request}")));
        heading.extend((!entry.ping.is_empty()).then(|| format!("pings {}", entry.ping.join(", "))));
        heading.extend(
            entry.replies.iter().flatten().map(|reply| format!("[{}: {}]", reply.session_id, word(reply.state))),
        );
        terminal::line(heading.join("  "))?;
        terminal::write(
            terminal::safe(&entry.content).lines().flat_map(|line| ["    ", line, "\n"]).collect::<String>(),
        )
    }

    /// Gives the last cursor.
    async fn pages<T: DeserializeOwned>(
        &self,
        query: &str,
        mut after: u64,
        mut each: impl FnMut(T) -> anyhow::Result<()>,
    ) -> anyhow::Result<u64> {
        loop {
            let page: Page<T> = self.client.get(&format!("{query}after={after}")).await?;
            page.entries.into_iter().try_for_each(&mut each)?;
            after = page.after;
            if !page.has_more {
                return Ok(after);
            }
        }
    }

    async fn all<T: DeserializeOwned>(&self, query: &str) -> anyhow::Result<Vec<T>> {
        let mut all = Vec::new();
        let keep = |value| {
            all.push(value);
            Ok(())
        };
        self.pages(query, 0, keep).await?;
        Ok(all)
    }

    async fn read(&self, group: &str, thread_id: Option<u64>, after: u64, follow: bool) -> anyhow::Result<()> {
        let only = thread_id.map(|id| format!("thread_id={id}&")).unwrap_or_default();
        let after = self.pages(&path(group, format!("entries?{only}")), after, |entry| self.entry(&entry)).await?;
        if !follow {
            return Ok(());
        }
        let mut entries =
            self.client.subscribe(&log_id(group), SubscribeOptions { after, ..Default::default() }).await?;
        let is_wanted = |id| thread_id.is_none_or(|wanted| wanted == id);
        while let Some(entry) = entries.next().await {
            match entry?.payload {
                Payload::CouncilEntry(entry) if is_wanted(entry.thread_id) => self.entry(&entry)?,
                Payload::CouncilPing(notice) if is_wanted(notice.thread_id) => {
                    terminal::note(format_args!(
                        "{} will not answer #{}: {}",
                        notice.author, notice.entry_id, notice.preview
                    ));
                }
                _ => {}
            }
        }
        Ok(())
    }

    async fn amend(&self, amendment: Amendment, status: Option<ComplaintStatus>) -> anyhow::Result<()> {
        let Amendment { complaint: Entry { group, entry_id }, content } = amendment;
        let annotation = Annotation { content, status, idempotency_key: None };
        let entry: CouncilEntry =
            self.client.post(&path(&group, format!("complaints/{entry_id}")), &annotation).await?;
        self.one(&entry, entry.entry_id)
    }
}
