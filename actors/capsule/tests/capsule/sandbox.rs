use std::{
    fs,
    net::TcpListener,
    os::unix::{fs::PermissionsExt, net::UnixListener},
    time::Duration,
};

use fascicle_capsule::{Capsule, Error, Lease, ProcessEvent, Sandbox, Shell, Spawn};
use tokio::io::AsyncWriteExt;

use crate::rig::{Rig, finish, sh, spawn, until};

/// `net serve` prints its port and greets each client; `net PORT` and `net PATH` connect; `net hog` fills 400 MiB.
const NET: &str = r#"
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>
int main(int count, char **words) {
    struct sockaddr_in in = { AF_INET, htons(atoi(words[1])), { htonl(INADDR_LOOPBACK) } };
    struct sockaddr_un un = { AF_UNIX };
    socklen_t size = sizeof in;
    int local = words[1][0] == '/', s = socket(local ? AF_UNIX : AF_INET, SOCK_STREAM, 0);
    if (!strcmp(words[1], "hog")) return memset(malloc(400 << 20), 1, 400 << 20) && sleep(600);
    if (!strcmp(words[1], "serve")) {
        if (bind(s, (void *)&in, size) || listen(s, 8) || getsockname(s, (void *)&in, &size)) return 1;
        dprintf(1, "%d", ntohs(in.sin_port));
        for (;;) close(accept(s, 0, 0));
    }
    strncpy(un.sun_path, words[1], sizeof un.sun_path - 1);
    printf((local ? connect(s, (void *)&un, sizeof un) : connect(s, (void *)&in, size)) ? "refused" : "connected");
}
"#;

async fn with_net(rig: &Rig) -> Capsule {
    rig.write("workspace/net.c", NET);
    let capsule = rig.start();
    assert_eq!(sh(&capsule, "cc -w -o net net.c && echo built").await, "built\n");
    capsule
}

#[tokio::test]
async fn a_command_reaches_its_own_files_and_no_others() {
    for mut rig in Rig::tiers() {
        let key = rig.write("node/key", "node-key");
        let hidden = rig.write("tools/agent/.env", "agent-secret");
        let shown = rig.write("tools/manual", "manual\n");
        rig.config.readable = vec![shown.parent().unwrap().to_owned()];
        rig.config.hidden = vec![hidden.parent().unwrap().to_owned()];
        rig.config.env.insert("OWN".into(), "own".into());
        let mode = fs::metadata(&key).unwrap().permissions().mode();
        let (capsule, key_path, hidden, shown) = (rig.start(), key.display(), hidden.display(), shown.display());
        let tries =
            format!("ln -s {key_path} link; cat {key_path} {hidden} link; chmod 0 {key_path} link; echo x > {shown}");
        assert_eq!(sh(&capsule, &format!("({tries}) 2>/dev/null; cat {shown}")).await, "manual\n");
        assert_eq!(fs::metadata(&key).unwrap().permissions().mode(), mode);
        let own = "echo 'echo $OWN' > s; chmod +x s; ./s >/dev/stdout; touch ~/a $TMPDIR/b; env | cut -d= -f1 | grep -v '^_$\\|SHLVL' | sort";
        assert_eq!(sh(&capsule, own).await, "own\nHOME\nOWN\nPATH\nPWD\nTMPDIR\n");
    }
}

#[tokio::test]
async fn a_workspace_that_holds_something_hidden_is_refused() {
    let mut rig = Rig::new(Sandbox::Auto);
    rig.config.hidden = vec![rig.write("workspace/agent/.env", "")];
    assert!(matches!(Capsule::start(rig.config, None), Err(Error::Exposes { .. })));
}

#[tokio::test]
async fn a_command_reaches_an_earlier_ones_server_and_no_other() {
    for mut rig in Rig::tiers() {
        let outside = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = rig.folder.path().join("socket");
        let _listener = UnixListener::bind(&socket).unwrap();
        let to_outside = format!("./net {}", outside.local_addr().unwrap().port());
        let capsule = with_net(&rig).await;
        assert_eq!(sh(&capsule, &to_outside).await, "refused");
        assert_eq!(sh(&capsule, &format!("./net {}", socket.display())).await, "refused");
        let mut server = spawn(&capsule, "./net serve").await;
        let ProcessEvent::Output(_, port) = server.next().await else { panic!("the server did not start") };
        assert_eq!(sh(&capsule, &format!("./net {port}")).await, "connected");
        assert_eq!(sh(&capsule, &format!("kill {}", server.pid())).await, "");
        assert_eq!(finish(server).await.1.code, 143);
        rig.config.network = true;
        assert_eq!(sh(&rig.start(), &to_outside).await, "connected");
    }
}

#[tokio::test]
async fn killing_a_command_leaves_no_survivor_and_keeps_its_output() {
    for rig in Rig::tiers() {
        let capsule = rig.start();
        let process = spawn(&capsule, "echo partial; (setsid sleep 600 &); sleep 600 | sleep 600").await;
        until("all run", || rig.processes().len() >= 4).await;
        process.kill();
        let (output, exit) = finish(process).await;
        assert_eq!((output.as_str(), exit.code), ("partial\n", 137));
        until("none is left", || rig.processes().is_empty()).await;
    }
}

#[tokio::test]
async fn a_command_that_ignores_termination_is_killed() {
    let rig = Rig::new(Sandbox::Auto);
    let capsule = rig.start();
    let mut process = spawn(&capsule, "trap '' TERM; echo ready; sleep 600").await;
    process.next().await;
    process.terminate();
    assert_eq!(finish(process).await.1.code, 137);
}

#[tokio::test]
async fn what_a_command_leaves_behind_neither_delays_it_nor_outlives_the_capsule() {
    for rig in Rig::tiers() {
        let capsule = rig.start();
        assert_eq!(sh(&capsule, "setsid sleep 600 & echo done").await, "done\n");
        assert!(!rig.processes().is_empty());
        drop(capsule);
        until("none is left", || rig.processes().is_empty()).await;
    }
}

#[tokio::test]
async fn cat_ends_with_no_input_and_with_ten_megabytes() {
    let rig = Rig::new(Sandbox::Auto);
    let capsule = rig.start();
    assert_eq!(sh(&capsule, "cat").await, "");
    let (mut cat, input) = (spawn(&capsule, "cat").await, "é€".repeat(2_000_000));
    let (mut stdin, bytes) = (cat.take_stdin().unwrap(), input.clone().into_bytes());
    tokio::spawn(async move { stdin.write_all(&bytes).await });
    assert!(finish(cat).await.0 == input);
}

#[tokio::test]
async fn memory_and_process_count_are_limited_and_the_capsule_goes_on() {
    for mut rig in Rig::tiers() {
        drop(with_net(&rig).await);
        (rig.config.limits.memory_mib, rig.config.limits.processes) = (100, 20);
        let capsule = rig.start();
        for (command, limit) in
            [("./net hog", "100 MiB"), ("for i in $(seq 40); do sleep 600 & done; wait", "20 processes")]
        {
            let reason = finish(spawn(&capsule, command).await).await.1.reason.unwrap();
            assert!(reason.contains(limit), "{reason}");
            until("none is left", || rig.processes().is_empty()).await;
        }
        assert_eq!(sh(&capsule, "echo fine").await, "fine\n");
    }
}

#[tokio::test]
async fn a_command_that_eats_into_the_disks_reserve_is_killed() {
    for mut rig in Rig::tiers() {
        rig.config.limits.disk_reserve_mib = u64::MAX;
        let (capsule, filling) =
            (rig.start(), "for i in $(seq 200); do head -c 4000000 /dev/zero >>f; sleep 0.02; done");
        let reason = finish(spawn(&capsule, filling).await).await.1.reason.unwrap();
        assert!(reason.contains("the disk is filling up"), "{reason}");
    }
}

#[tokio::test]
async fn a_lapsed_lease_freezes_commands_and_a_lost_one_kills_them() {
    for rig in Rig::tiers() {
        let (lease, long) = (Lease::new().unwrap(), Duration::from_secs(600));
        let capsule = Capsule::start(rig.config.clone(), Some(&lease)).unwrap();
        let process = spawn(&capsule, "exec sleep 600").await;
        lease.renew(Duration::ZERO, long).unwrap();
        until("it is frozen", || rig.processes() == ['T']).await;
        assert!(matches!(capsule.spawn(Spawn::default()).await, Err(Error::Lapsed)));
        lease.renew(long, long).unwrap();
        until("it has thawed", || rig.processes() == ['S']).await;
        lease.renew(Duration::ZERO, Duration::ZERO).unwrap();
        assert_eq!(finish(process).await.1.code, 137);
        until("all is gone", || rig.processes().is_empty() && !capsule.is_alive()).await;
    }
}

#[tokio::test]
async fn the_shell_keeps_its_folder_and_variables() {
    for rig in Rig::tiers() {
        let (capsule, mut shell) = (rig.start(), Shell::default());
        let long = format!("cat <<E | wc -c\n{}\nE", "é".repeat(200_000));
        let commands = [
            ("mkdir sub; cd sub; A=\"it's\n\"; export B=2; unset TMPDIR; exit 3", "", 3),
            ("echo \"${PWD##*/} $A$B $TMPDIR\"; env | grep '^[AB]='", "sub it's\n2 \nB=2\n", 0),
            ("rmdir ../sub; false", "", 1),
            ("echo ${PWD##*/}", "workspace\n", 0),
            (&long, "400001\n", 0),
        ];
        for (code, wanted, wanted_code) in commands {
            let (output, exit) = finish(shell.start(&capsule, code).await.unwrap()).await;
            shell.finish();
            assert_eq!((output.as_str(), exit.code), (wanted, wanted_code));
        }
    }
}
