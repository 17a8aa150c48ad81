//! Whole programs under the launcher: the examples, and ranks that fail.

use std::env;
use std::process::Output;

use farside::{Active, Window};

use crate::support::Placement;

const EXAMPLES: [&str; 9] = [
    "ring",
    "out_of_core",
    "load_file",
    "halo",
    "hash_table",
    "matmul",
    "pipeline",
    "cg",
    "particles",
];

fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

fn run_examples(hosts: &[u32], rails: u32) {
    let placement = Placement { hosts: hosts.to_vec(), rails };
    let built = env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples");
    for example in EXAMPLES {
        let program = built.join(example);
        assert!(program.exists(), "{program:?} is missing: run `cargo build --examples`");
        let Some(mut command) = placement.command("run") else { return };
        let output = command.args(["--timeout", "120"]).arg(program).output().unwrap();
        let verdict = format!("{example}: {} ranks", hosts.iter().sum::<u32>());
        assert!(output.status.success() && text(&output).contains(&verdict), "{}", text(&output));
    }
}

#[test]
fn the_examples_pass_on_one_host() {
    for ranks in [1, 2, 3, 8] {
        run_examples(&[ranks], 1);
    }
}

#[test]
fn the_examples_pass_across_hosts() {
    run_examples(&[2, 1, 1], 2);
}

/// Rank 1 fails while it holds a window, and the others wait for it in a fence.
fn fail_at_rank_1(how: &str) {
    farside::run(|world| {
        let mut window = Window::<u8, Active>::allocate(world, 1)?;
        match how {
            _ if world.rank() != 1 => {}
            "error" => return Err("out of luck".into()),
            "panic" => panic!("out of luck"),
            _ => {
                let epoch = || window.fence::<()>(|_| panic!("out of luck"));
                // The job must end even if the program would go on.
                drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(epoch)));
            }
        }
        Ok(window.fence(|_| Ok(()))?)
    });
}

#[test]
fn a_rank_that_fails_ends_the_job_with_its_reason() {
    if let Ok(how) = env::var("HOW_TO_FAIL") {
        return fail_at_rank_1(&how);
    }
    for (how, status) in [("error", 1), ("panic", 101), ("panic in an epoch", 101)] {
        let mut command = Placement { hosts: vec![3], rails: 1 }.command("run").unwrap();
        command.args(["--timeout", "120"]).arg(env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
        let output = command.env("HOW_TO_FAIL", how).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{}", text(&output));
        assert!(text(&output).contains("out of luck"), "{}", text(&output));
    }
}
