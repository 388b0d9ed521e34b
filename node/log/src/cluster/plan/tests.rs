use super::*;

const UP: Node = Node { standing: Standing::Active, live: true, gone: false };

impl Survey {
    fn of(nodes: NodeId) -> Self {
        let alone = Placement { leader: 1, voters: [1].into(), ..Placement::default() };
        let groups = (0..12).chain([META]).map(|id| (id, alone.clone())).collect();
        let mut survey = Self { nodes: [(1, UP)].into(), groups, complete: true };
        for node in 2..=nodes {
            survey.set(node, UP);
        }
        survey
    }

    /// Changes a node, then takes steps until none is left. Gives their number.
    fn set(&mut self, id: NodeId, node: Node) -> usize {
        self.nodes.insert(id, node);
        for taken in 0..500 {
            let live: BTreeSet<_> = self.nodes.keys().copied().filter(|node| self.is_live(*node)).collect();
            for group in self.groups.values_mut() {
                group.behind = group.holders().filter(|node| !live.contains(node)).collect();
                if !live.contains(&group.leader) || !group.voters.contains(&group.leader) {
                    group.leader = *group.voters.intersection(&live).next().expect("a live voter");
                }
            }
            let Some((id, step)) = self.steps().into_iter().next() else { return taken };
            let group = self.groups.get_mut(&id).unwrap();
            match step {
                Step::AddLearner(node) => assert!(!group.holds(node) && group.learners.insert(node)),
                Step::RemoveLearner(node) => assert!(group.learners.remove(&node)),
                Step::MoveLeader(node) => group.leader = *group.voters.get(&node).expect("only a voter leads"),
                Step::SetVoters(voters) => {
                    assert!(voters.iter().all(|node| group.holds(*node)));
                    group.learners = group.holders().filter(|node| !voters.contains(node)).collect();
                    group.voters = voters;
                }
            }
        }
        panic!("the plan does not converge");
    }

    fn replicas(&self) -> Vec<usize> {
        self.nodes.keys().map(|node| self.shards().filter(|(_, group)| group.holds(*node)).count()).collect()
    }

    fn leaders(&self) -> Vec<usize> {
        self.nodes.keys().map(|node| self.leads(*node)).collect()
    }

    fn every_group_has(&self, voters: &[NodeId], learners: &[NodeId]) -> bool {
        self.groups.values().all(|group| group.voters.iter().eq(voters) && group.learners.iter().eq(learners))
    }
}

fn is_even(counts: &[usize]) -> bool {
    counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1
}

#[test]
fn the_second_node_learns_and_the_third_makes_three_voters() {
    assert!(Survey::of(2).every_group_has(&[1], &[2]));
    assert!(Survey::of(3).every_group_has(&[1, 2, 3], &[]));
}

#[test]
fn replicas_and_leaders_spread_evenly_at_every_size() {
    for size in 3..=14 {
        let survey = Survey::of(size);
        assert!(is_even(&survey.replicas()), "{size}: {:?}", survey.replicas());
        assert!(is_even(&survey.leaders()), "{size}: {:?}", survey.leaders());
        assert!(survey.groups.values().all(|group| group.voters.len() == 3));
        assert_eq!(survey.groups[&META].holders().count() as u64, size);
    }
}

#[test]
fn a_silent_node_keeps_its_replicas_until_it_is_gone() {
    let mut survey = Survey::of(5);
    assert_eq!(survey.set(2, Node { live: false, ..UP }), 0);
    survey.set(2, Node { live: false, gone: true, ..UP });
    assert_eq!(survey.replicas(), [9, 0, 9, 9, 9]);
    assert!(!survey.groups[&META].voters.contains(&2));
}

#[test]
fn a_gone_node_keeps_its_votes_while_none_can_replace_it() {
    let mut survey = Survey::of(3);
    survey.set(3, Node { live: false, gone: true, ..UP });
    assert!(survey.every_group_has(&[1, 2, 3], &[]));
}

#[test]
fn draining_one_of_three_moves_leaders_and_keeps_the_protection() {
    let mut survey = Survey::of(3);
    survey.set(1, Node { standing: Standing::Draining, ..UP });
    assert!(survey.every_group_has(&[1, 2, 3], &[]));
    assert_eq!(survey.leaders(), [0, 6, 6]);
}

#[test]
fn nodes_leave_down_to_the_last() {
    let mut survey = Survey::of(4);
    let leaving = Node { standing: Standing::Leaving, ..UP };
    survey.set(1, leaving);
    assert!(survey.every_group_has(&[2, 3, 4], &[]));
    survey.set(2, leaving);
    assert!(survey.every_group_has(&[3], &[4]));
    survey.set(3, leaving);
    assert!(survey.every_group_has(&[4], &[]));
}

#[test]
fn a_learner_that_is_behind_gets_no_vote_and_no_second_copy() {
    let mut survey = Survey::of(2);
    survey.nodes.insert(3, UP);
    let group = survey.groups.get_mut(&0).unwrap();
    group.learners.insert(3);
    group.behind.insert(3);
    assert_eq!(survey.steps(), []);
}

#[test]
fn any_sequence_of_joins_drains_and_losses_converges() {
    for seed in 0..10 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut survey = Survey::of(4);
        for _ in 0..6 {
            let sound: Vec<_> = survey.staying().filter(|node| survey.is_live(*node)).collect();
            let (node, next) = (random.choice(&sound).copied().unwrap(), survey.nodes.len() as u64 + 1);
            match random.u8(..5) {
                0 if sound.len() > 3 => survey.set(node, Node { live: false, gone: true, ..UP }),
                1 if sound.len() > 3 => survey.set(node, Node { standing: Standing::Leaving, ..UP }),
                2 => survey.set(node, Node { standing: Standing::Draining, ..UP }),
                3 => survey.set(node, UP),
                _ => survey.set(next, UP),
            };
            let sound = |node: &NodeId| survey.reluctance(*node) <= Reluctance::Draining;
            assert!(survey.groups.values().all(|group| group.voters.iter().filter(|node| sound(node)).count() == 3));
        }
    }
}
