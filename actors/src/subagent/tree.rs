//! What one invocation and all the children below it share. It is kept beside the root's log.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use fascicle_wire::journal::{Note, Table};
use fascicle_wire::{Code, Fault};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{Budget, Definition, notes};

pub(super) struct Tree {
    /// The root's invocation.
    pub origin: String,
    pub budgets: Vec<Arc<Budget>>,
    record: Mutex<Record>,
    /// The children whose parents wait for them, with the budgets that those parents have. No other may run.
    awaited: Mutex<HashMap<String, Vec<Arc<Budget>>>>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Record {
    max_depth: u32,
    max_children: u32,
    children: u32,
    /// Each limit in dollars, with the billionths spent.
    budgets: Vec<(f64, u64)>,
    /// The children that outlive their commands.
    team: BTreeMap<String, Used>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Used {
    turns: u32,
    /// The last invocation that was counted.
    through: String,
}

/// Lets a child run until it is dropped.
pub(super) struct Awaited(Arc<Tree>, String);

impl Drop for Awaited {
    fn drop(&mut self) {
        self.0.awaited.lock().remove(&self.1);
    }
}

impl Tree {
    pub fn new(origin: &str, root: &Definition) -> Self {
        let (max_depth, max_children) = (root.limits.subagent_depth, root.limits.subagent_children);
        Self {
            budgets: root.budgets.clone(),
            ..Self::restore(origin, Record { max_depth, max_children, ..Record::default() })
        }
    }

    pub fn restore(origin: &str, record: Record) -> Self {
        let restore = |&(limit_usd, spent)| {
            let budget = Budget::new(limit_usd);
            budget.charge(spent);
            Arc::new(budget)
        };
        let budgets = record.budgets.iter().map(restore).collect();
        Self { origin: origin.to_owned(), budgets, record: Mutex::new(record), awaited: Mutex::default() }
    }

    pub fn key(origin: &str) -> String {
        format!("tree/{origin}")
    }

    pub fn to_note(&self) -> Note {
        let budgets = self.budgets.iter().map(|budget| (budget.limit_usd(), budget.spent_nano_usd())).collect();
        notes::put(Table::State, Self::key(&self.origin), &Record { budgets, ..self.record.lock().clone() })
    }

    /// Counts one more child, `depth` below the root. A member of a team is named.
    pub fn admit(&self, depth: u32, member: Option<&str>) -> Result<(), Fault> {
        let mut record = self.record.lock();
        let Record { max_depth, max_children, .. } = *record;
        let refuse = |message| Err(Fault::new(Code::TooLarge, message));
        if depth > max_depth {
            return refuse(format!(
                "subagents nest at most {max_depth} deep (limits.subagent_depth); do the work here"
            ));
        }
        if record.children >= max_children {
            return refuse(format!("the tree has started its {max_children} subagents (limits.subagent_children)"));
        }
        record.children += 1;
        record.team.extend(member.map(|id| (id.to_owned(), Used::default())));
        Ok(())
    }

    pub fn has_team(&self) -> bool {
        !self.record.lock().team.is_empty()
    }

    pub fn turns_used(&self, member: &str) -> u32 {
        self.record.lock().team.get(member).map_or(0, |used| used.turns)
    }

    /// Counts an invocation's turns. False if a crash has made this the second time.
    pub fn count(&self, member: &str, invocation: &str, turns: u32) -> bool {
        let mut record = self.record.lock();
        let used = record.team.entry(member.to_owned()).or_default();
        let is_new = used.through != invocation;
        if is_new {
            *used = Used { turns: used.turns.saturating_add(turns), through: invocation.to_owned() };
        }
        is_new
    }

    pub fn wait_for(self: &Arc<Self>, child: &str, budgets: Vec<Arc<Budget>>) -> Awaited {
        self.awaited.lock().insert(child.to_owned(), budgets);
        Awaited(self.clone(), child.to_owned())
    }

    /// `None` if no parent waits for the child.
    pub fn budgets_for(&self, child: &str) -> Option<Vec<Arc<Budget>>> {
        self.awaited.lock().get(child).cloned()
    }
}
