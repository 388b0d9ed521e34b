//! Scenes of the Improve register.

use super::*;

pub fn scenes() -> Vec<Act> {
    acts![DYING:
        complaints_are_listed_annotated_closed_and_reopened_while_improve_is_on,
        a_failed_command_complains_without_pings_code_or_output,
    ]
}

async fn register(scene: &Scene, status: &str) -> Vec<Value> {
    scene.read(&format!("complaints?status={status}")).await["entries"].as_array().unwrap().clone()
}

async fn complaints_are_listed_annotated_closed_and_reopened_while_improve_is_on(scene: Scene) {
    let unregistered = scene.publish("while it was off", json!({"kind": "complain"})).await;
    scene.patiently(&scene.route("settings"), json!({"improve": true})).await;
    scene.publish("no complaint", json!({})).await;
    let id = scene.publish("The build is slow\nSteps: ...", json!({"kind": "complain"})).await;
    scene.kill().await;

    let amend = async |id: u64, body| scene.insist("POST", &scene.route(&format!("complaints/{id}")), Some(body)).await;
    scene.publish("After the kill", json!({"kind": "complain"})).await;
    assert_eq!(field(&register(&scene, "open").await, "title"), ["The build is slow", "After the kill"]);
    amend(id, json!({"content": "seen on main too"})).await.ok();
    amend(id, json!({"status": "closed"})).await.ok();
    let closed = &register(&scene, "closed").await[0];
    assert_eq!(json!([closed["entry_id"], closed["annotations"], closed["automatic"]]), json!([id, 2, false]));
    assert_eq!(register(&scene, "open").await.len(), 1);
    amend(id, json!({"content": "it is back", "status": "open"})).await.ok();
    assert!(register(&scene, "closed").await.is_empty() && register(&scene, "open").await[0]["entry_id"] == id);
    let thread = scene.read(&format!("entries?thread_id={id}&after={id}")).await;
    assert_eq!(field(thread["entries"].as_array().unwrap(), "content"), ["seen on main too", "Closed.", "it is back"]);
    amend(unregistered, json!({"content": "?"})).await.refused(404, "not in the Improve register");
    amend(id, json!({})).await.refused(400, "content or a status");
}

async fn a_failed_command_complains_without_pings_code_or_output(scene: Scene) {
    let bo = scene.member("bo", LIVING).await;
    let cy = scene.create("cy", LIVING, json!({"group": scene.group, "agent": "hasty"})).await;
    scene.patiently(&scene.route("settings"), json!({"improve": true})).await;
    scene.ts(&bo, "'this one works'").await;
    scene.ts(&bo, "console.log('private'); throw new Error('private')").await;
    scene.kill().await;

    scene.run(&cy, "sh:echo private; sleep 600").await;
    let filed = scene.council(&scene.group, 2).await;
    assert!(!json!(filed).to_string().contains("private"));
    let complaint =
        |title: String| filed.iter().find(|entry| entry["title"] == title).unwrap_or_else(|| panic!("{title}"));
    let failed = complaint(format!("A command failed in session {bo}"));
    for entry in [failed, complaint(format!("A command timed out in session {cy}"))] {
        assert_eq!(json!([entry["ping"], entry["kind"], entry["author_kind"]]), json!([[], "complain", "runtime"]));
        assert!([" ms, as command cmd_", " in turn "].iter().all(|fact| field([entry], "content")[0].contains(fact)));
    }
    let lookup = field([failed], "content")[0].rsplit("The evidence: ").next().unwrap();
    let evidence = scene.value(&bo, &format!("(await {lookup}).entries.slice(0, 3)")).await;
    assert!(evidence.to_string().contains("throw new Error"));

    let id = &failed["entry_id"];
    scene.say(&bo, "I had the wrong path", json!({ "thread_id": id })).await;
    scene.ts(&bo, &format!("await council.annotate({id}, {{ status: 'closed', idempotency_key: 'k' }})")).await;
    let listed = scene.value(&bo, "[await council.complaints(), await council.complaints({ status: 'closed' })]").await;
    for page in listed.as_array().unwrap() {
        assert!(matches!(&page["entries"].as_array().unwrap()[..], [only] if only["automatic"] == true), "{page}");
    }
}
