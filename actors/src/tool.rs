//! Tools: what the model can call.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fascicle_engine::ToolSpec;
use fascicle_wire::payload::{Attachment, ToolUpdate};
use fascicle_wire::{Fault, Json, Payload};
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Invocation, clip};

/// Any error. Its text is what the model sees.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

const REPORTED_PROBLEMS: usize = 5;

#[async_trait]
pub trait ToolHandler: Send + Sync {
    /// The last of a call's checks. It can wait as long as it likes, for an approval say: the call has not started,
    /// so after a restart it is prepared again. An error is the call's result.
    async fn prepare(&self, _arguments: &Value, _call: &ToolContext) -> Result<(), BoxError> {
        Ok(())
    }

    /// Runs once its `tool:call` has committed.
    async fn run(&self, arguments: Value, call: ToolContext) -> Result<ToolOutput, BoxError>;
}

#[derive(Clone)]
pub struct Tool {
    spec: Arc<ToolSpec>,
    validator: Arc<jsonschema::Validator>,
    pub(crate) handler: Arc<dyn ToolHandler>,
    pub(crate) sequential: bool,
    pub(crate) idempotent: bool,
    pub(crate) cancel_grace: Duration,
}

impl Tool {
    /// Fails if `spec.parameters` is not a JSON Schema.
    pub fn new(spec: ToolSpec, handler: impl ToolHandler + 'static) -> Result<Self, Fault> {
        let validator = jsonschema::validator_for(&spec.parameters)
            .map_err(|error| Fault::bad_request(format_args!("the schema of the tool {}: {error}", spec.name)))?;
        Ok(Self {
            spec: Arc::new(spec),
            validator: Arc::new(validator),
            handler: Arc::new(handler),
            sequential: false,
            idempotent: false,
            cancel_grace: Duration::from_millis(250),
        })
    }

    /// A tool whose schema comes from the type of its arguments.
    ///
    /// # Panics
    /// If that type's [`JsonSchema`] is not a valid schema.
    pub fn typed<A, O, F>(
        name: impl Into<String>,
        description: impl Into<String>,
        run: impl Fn(A, ToolContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        A: DeserializeOwned + JsonSchema + 'static,
        O: Into<ToolOutput>,
        F: Future<Output = Result<O, BoxError>> + Send,
    {
        // Several providers refuse `$ref` and `$schema`.
        let settings = SchemaSettings::draft2020_12().with(|s| (s.inline_subschemas, s.meta_schema) = (true, None));
        let mut schema = settings.into_generator().into_root_schema_for::<A>();
        schema.remove("title");
        let spec = ToolSpec { name: name.into(), description: description.into(), parameters: schema.to_value() };
        Self::new(spec, Typed(run, PhantomData)).expect("a derived schema is valid")
    }

    /// Any batch that calls this tool runs one call at a time.
    pub fn sequential(self) -> Self {
        Self { sequential: true, ..self }
    }

    /// A call that was running at a crash is run again, and not reported as `unknown`.
    pub fn idempotent(self) -> Self {
        Self { idempotent: true, ..self }
    }

    /// How long a cancelled call has to return what it has, before its future is dropped. The default is 250 ms.
    pub fn cancel_grace(self, cancel_grace: Duration) -> Self {
        Self { cancel_grace, ..self }
    }

    pub fn name(&self) -> &str {
        &self.spec.name
    }

    pub fn spec(&self) -> &ToolSpec {
        &self.spec
    }

    /// The error is worded for the model.
    pub(crate) fn validate(&self, arguments: &Value) -> Result<(), String> {
        let problems = self.validator.iter_errors(arguments).take(REPORTED_PROBLEMS);
        let problems: Vec<_> =
            problems.map(|error| clip(format!("- arguments{}: {error}", error.instance_path()), 500)).collect();
        if problems.is_empty() {
            return Ok(());
        }
        Err(format!("The arguments do not match the schema of {}:\n{}", self.name(), problems.join("\n")))
    }
}

struct Typed<R, A>(R, PhantomData<fn(A)>);

#[async_trait]
impl<R, A, O, F> ToolHandler for Typed<R, A>
where
    R: Fn(A, ToolContext) -> F + Send + Sync,
    A: DeserializeOwned,
    O: Into<ToolOutput>,
    F: Future<Output = Result<O, BoxError>> + Send,
{
    async fn run(&self, arguments: Value, call: ToolContext) -> Result<ToolOutput, BoxError> {
        let running = (self.0)(serde_json::from_value(arguments)?, call);
        Ok(running.await?.into())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolOutput {
    /// What the model reads.
    pub content: String,
    /// Images and files for the model.
    pub attachments: Vec<Attachment>,
    /// For programs that read the log. The model never sees it.
    pub details: Option<Json>,
    pub is_error: bool,
    /// Ends the loop without another model call, if every result of the batch has it.
    pub terminate: bool,
}

impl ToolOutput {
    pub fn error(message: impl ToString) -> Self {
        Self { content: message.to_string(), is_error: true, ..Self::default() }
    }
}

impl<T: Into<String>> From<T> for ToolOutput {
    fn from(content: T) -> Self {
        Self { content: content.into(), ..Self::default() }
    }
}

/// One call of a tool.
#[derive(Clone)]
pub struct ToolContext {
    /// Writes entries and notes, tells of a cancel, and starts nested invocations.
    pub invocation: Invocation,
    /// The model's id for the call, which is unique only within its message.
    pub call_id: String,
    pub tool: String,
    /// The `seq` of the `model:end` that asked for the call, and the call's place in it.
    pub(crate) place: (u64, usize),
}

impl ToolContext {
    /// An id that no other call in this thread has, and that is the same after a restart.
    pub fn key(&self) -> String {
        format!("{}-{}", self.place.0, self.place.1)
    }

    /// Resolves when the invocation is cancelled.
    pub async fn cancelled(&self) {
        self.invocation.cancelled().await;
    }

    /// Reports progress, waiting while the log is behind. Progress after the call's result is dropped.
    pub async fn update(&self, content: impl Into<String>, details: Option<Json>) {
        let content = clip(content.into(), self.invocation.agent().limits.tool_result_bytes);
        let (answer, index) = self.place;
        let call = self.invocation.step(|steps| steps.open().turn.calls.get(index)?.started).ok().flatten();
        let update = ToolUpdate { call_id: self.call_id.clone(), tool: self.tool.clone(), content, details, call };
        let change = Payload::ToolUpdate(update).into();
        let written = self.invocation.write_if(change, |open| open.turn.is_running(answer, index)).await;
        if let Err(fault) = written {
            tracing::debug!(tool = self.tool, %fault, "progress was dropped");
        }
    }
}
