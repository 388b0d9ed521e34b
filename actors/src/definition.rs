//! What an agent is made of, and how a name leads to one.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use fascicle_capsule::policy::Policy;
use fascicle_engine::{Demo, Engine, RetryPolicy, ThinkingBudgets, ThinkingLevel};
use fascicle_wire::payload::{AgentError, QueueMode, ThreadSettings, ToolExecution};
use fascicle_wire::{Code, Fault};
use parking_lot::RwLock;
use serde::Deserialize;
use serde::de::IntoDeserializer;

use crate::{Budget, Folder, Hooks, Pathway, Tool};

/// The name of the engine under `[engine]`.
pub const DEFAULT_ENGINE: &str = "default";

/// One version of an agent. Cloning it shares its engines, tools and hooks.
#[derive(Clone)]
pub struct Definition {
    pub name: String,
    pub version: String,
    pub system_prompt: Arc<str>,
    /// Always has [`DEFAULT_ENGINE`].
    pub engines: BTreeMap<String, Arc<dyn Engine>>,
    /// The name of the engine that the loop calls.
    pub engine: String,
    /// Replaces that engine's own model.
    pub model: Option<String>,
    pub tools: Vec<Tool>,
    /// Each kind of hook runs in this order.
    pub hooks: Vec<Arc<dyn Hooks>>,
    /// By route. The agent loop is not among them.
    pub pathways: BTreeMap<String, Arc<dyn Pathway>>,
    pub options: LoopOptions,
    pub limits: Limits,
    /// The waits between attempts. Their number is [`Limits::attempts`].
    pub retry: RetryPolicy,
    /// Each is charged for every model call, and any that is spent stops the next.
    pub budgets: Vec<Arc<Budget>>,
    /// What requests and parents have taken away from the folder's policy.
    pub narrowings: Vec<Policy>,
    /// Routes calls to one provider cache. By default it is the thread's id.
    pub session_id: Option<String>,
    /// The folder that it was loaded from.
    pub folder: Option<Arc<Folder>>,
}

/// `[loop]` in `agent.toml`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LoopOptions {
    pub thinking: ThinkingLevel,
    pub thinking_budgets: ThinkingBudgets,
    pub tool_execution: ToolExecution,
    pub steering_mode: QueueMode,
    pub follow_up_mode: QueueMode,
    /// Summarise the older messages when the context nears the model's window.
    pub compact: bool,
    /// Log each of the provider's own events, as `model:raw`.
    pub raw_events: bool,
}

impl Default for LoopOptions {
    fn default() -> Self {
        Self {
            thinking: ThinkingLevel::Off,
            thinking_budgets: ThinkingBudgets::default(),
            tool_execution: ToolExecution::Parallel,
            steering_mode: QueueMode::OneAtATime,
            follow_up_mode: QueueMode::OneAtATime,
            compact: true,
            raw_events: false,
        }
    }
}

/// `[limits]` in `agent.toml`: those of one invocation.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Tries of one model call, the first included.
    pub attempts: u32,
    pub turns: u32,
    /// Wall-clock seconds from `pathway:start`.
    pub time_s: Option<f64>,
    pub cost_usd: Option<f64>,
    /// A longer result is cut, and the cut is marked.
    pub tool_result_bytes: usize,
    /// How far subagents may nest below it, and how many it and they may start in all.
    pub subagent_depth: u32,
    pub subagent_children: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            attempts: 4,
            turns: 100,
            time_s: None,
            cost_usd: None,
            tool_result_bytes: 1 << 20,
            subagent_depth: 2,
            subagent_children: 32,
        }
    }
}

impl Definition {
    pub fn new(name: impl Into<String>, engine: impl Engine + 'static) -> Self {
        Self::with_shared_engine(name, Arc::new(engine))
    }

    /// For an engine from [`fascicle_engine::build`].
    pub fn with_shared_engine(name: impl Into<String>, engine: Arc<dyn Engine>) -> Self {
        Self {
            name: name.into(),
            version: "embedded".into(),
            system_prompt: Arc::default(),
            engines: BTreeMap::from([(DEFAULT_ENGINE.to_owned(), engine)]),
            engine: DEFAULT_ENGINE.into(),
            model: None,
            tools: Vec::new(),
            hooks: Vec::new(),
            pathways: BTreeMap::new(),
            options: LoopOptions::default(),
            limits: Limits::default(),
            retry: RetryPolicy::default(),
            budgets: Vec::new(),
            narrowings: Vec::new(),
            session_id: None,
            folder: None,
        }
    }

    /// The agent that every node has. It needs no key, and says that it is not a model.
    pub fn demo() -> Self {
        Self { version: "built-in".into(), ..Self::new("demo", Demo::default()) }
    }

    pub fn system(self, prompt: impl Into<Arc<str>>) -> Self {
        Self { system_prompt: prompt.into(), ..self }
    }

    /// Adds a tool, in place of any with the same name.
    pub fn tool(mut self, tool: Tool) -> Self {
        self.tools.retain(|other| other.name() != tool.name());
        self.tools.push(tool);
        self
    }

    pub fn hooks(mut self, hooks: impl Hooks + 'static) -> Self {
        self.hooks.push(Arc::new(hooks));
        self
    }

    pub fn pathway(mut self, route: impl Into<String>, pathway: impl Pathway + 'static) -> Self {
        self.pathways.insert(route.into(), Arc::new(pathway));
        self
    }

    pub fn named_engine(&self, name: &str) -> Result<&Arc<dyn Engine>, AgentError> {
        self.engines.get(name).ok_or_else(|| {
            let available: Vec<_> = self.engines.keys().cloned().collect();
            let message = format!("{} has no engine {name:?}; it has {}", self.name, available.join(", "));
            AgentError::EngineNotFound { message, engine: name.to_owned(), available }
        })
    }

    /// Puts a thread's own settings on top of the agent's.
    pub(crate) fn apply(&mut self, settings: &ThreadSettings) {
        if let Some(prompt) = &settings.system_prompt {
            self.system_prompt = prompt.as_str().into();
        }
        if let Some(engine) = &settings.engine {
            self.engine.clone_from(engine);
        }
        if let Some(model) = &settings.model {
            self.model = Some(model.clone()).filter(|model| !model.is_empty());
        }
        self.offer_only(settings.tools.as_deref());
        let options = &mut self.options;
        let level = settings.thinking_level.as_deref().and_then(|level| thinking_level(level).ok());
        options.thinking = level.unwrap_or(options.thinking);
        options.tool_execution = settings.tool_execution.unwrap_or(options.tool_execution);
        options.steering_mode = settings.steering_mode.unwrap_or(options.steering_mode);
        options.follow_up_mode = settings.follow_up_mode.unwrap_or(options.follow_up_mode);
    }

    pub(crate) fn tool_names(&self) -> Vec<String> {
        self.tools.iter().map(|tool| tool.name().to_owned()).collect()
    }

    pub(crate) fn offer_only(&mut self, names: Option<&[String]>) {
        self.tools.retain(|tool| names.is_none_or(|names| names.iter().any(|name| name == tool.name())));
    }

    pub(crate) fn settings(&self) -> ThreadSettings {
        let own_model = || Some(self.engines.get(&self.engine)?.model().to_owned());
        ThreadSettings {
            held: None,
            system_prompt: Some(self.system_prompt.to_string()),
            engine: Some(self.engine.clone()),
            model: self.model.clone().or_else(own_model),
            thinking_level: Some(self.options.thinking.as_str().into()),
            tools: Some(self.tool_names()),
            tool_execution: Some(self.options.tool_execution),
            steering_mode: Some(self.options.steering_mode),
            follow_up_mode: Some(self.options.follow_up_mode),
        }
    }
}

pub(crate) fn thinking_level(name: &str) -> Result<ThinkingLevel, Fault> {
    ThinkingLevel::deserialize(name.into_deserializer())
        .map_err(|error: serde::de::value::Error| Fault::bad_request(error).within("thinkingLevel"))
}

/// Finds agents. It is called for every invocation, so it must be quick.
pub trait Agents: Send + Sync + 'static {
    /// That version of the agent, or its latest. An unknown one is [`Code::NotFound`].
    fn resolve(&self, name: &str, version: Option<&str>) -> Result<Arc<Definition>, Fault>;
}

/// The agents that a program defines in Rust. It keeps the latest version of each.
#[derive(Default)]
pub struct Registry(RwLock<HashMap<String, Arc<Definition>>>);

impl Registry {
    /// Replaces any agent of the same name. A running invocation keeps the one that it started with.
    pub fn register(&self, definition: Definition) {
        self.0.write().insert(definition.name.clone(), Arc::new(definition));
    }

    pub fn all(&self) -> Vec<Arc<Definition>> {
        self.0.read().values().cloned().collect()
    }
}

impl Agents for Registry {
    fn resolve(&self, name: &str, version: Option<&str>) -> Result<Arc<Definition>, Fault> {
        let found = self.0.read().get(name).cloned();
        found
            .filter(|found| version.is_none_or(|version| version == found.version))
            .ok_or_else(|| Fault::new(Code::NotFound, format_args!("there is no agent {name:?}")))
    }
}
