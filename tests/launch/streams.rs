//! Standard input, output and error.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::process::Stdio;

use rustix::process::Signal;

use crate::harness::{Job, Site, run, sorted, until};

#[test]
fn lines_written_in_pieces_come_out_whole() {
    let script = r#"initialise
        printf "$PMI_RANK-"; printf "e$PMI_RANK-" >&2; fence
        head -c 300000 /dev/zero | tr '\0' $PMI_RANK; fence
        echo; echo end >&2; finalise"#;
    for site in Site::all() {
        let outcome = run(&mut site.script(&[], script));
        let expected = ["0", "1", "2", "3"].map(|rank| format!("{rank}-{}", rank.repeat(300_000)));
        assert!(sorted(&outcome.out) == expected);
        assert_eq!(sorted(&outcome.err), ["e0-end", "e1-end", "e2-end", "e3-end"]);
    }
}

#[test]
fn much_output_arrives_complete_and_in_each_ranks_order() {
    for site in Site::all() {
        let mut next = [1; 4];
        let outcome = run(&mut site.command(&["--tag-output", "seq", "120000"]));
        for line in outcome.out.lines() {
            let rank: usize = line[1..2].parse().unwrap();
            assert_eq!(line[4..].parse(), Ok(next[rank]));
            next[rank] += 1;
        }
        assert_eq!((outcome.status, next), (0, [120_001; 4]));
    }
}

#[test]
fn last_lines_without_a_newline_stay_apart() {
    let outcome = run(&mut Site::local().script(&[], "printf $PMI_RANK"));
    assert_eq!(outcome.lines(), ["0", "1", "2", "3"]);
}

#[test]
fn output_through_a_filter_that_outlives_the_rank_is_not_lost() {
    let outcome = run(&mut Site::local().script(&["-n", "1"], "exec > >(sort); echo b; echo a"));
    assert_eq!(outcome.out, "a\nb\n");
}

#[test]
fn input_reaches_rank_0_alone_and_unchanged() {
    let text: String = (0..400_000).map(|n| format!("{n}\0\r")).collect();
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    for site in Site::all() {
        file.rewind().unwrap();
        let outcome = run(site.command(&["cat"]).stdin(file.try_clone().unwrap()));
        assert!(outcome.status == 0 && outcome.out == text);
    }
}

#[test]
fn endless_input_that_nobody_reads_does_not_keep_the_job_alive() {
    let mut command = Site::local().command(&["echo", "done"]);
    assert_eq!(run(command.stdin(File::open("/dev/zero").unwrap())).lines(), ["done"; 4]);
}

#[test]
fn a_prompt_shows_before_its_answer_is_typed() {
    let options = ["-n", "1", "--tag-output"];
    let mut command = Site::local().script(&options, "printf 'size? '; read -r n; echo got $n");
    let mut job = Job::start(command.stdin(Stdio::piped()));
    job.await_lines(1);
    job.type_in("7\n");
    assert_eq!(job.finish().lines(), ["[0] size? got 7"]);
}

#[test]
fn a_progress_bar_shows_as_it_is_drawn_and_shares_no_line() {
    let script = r"initialise
        on 3 && printf '\r1%%\r2%%'; on 0 && read -r; fence
        on 0 && echo line && read -r; fence
        on 3 && printf '\r3%%\r\n'; finalise";
    let mut job = Job::start(Site::local().script(&["-l"], script).stdin(Stdio::piped()));
    for shown in ["2%", "line\n"] {
        until(shown, || job.out().ends_with(shown));
        job.type_in("\n");
    }
    assert_eq!(job.finish().out, "[3] \r[3] 1%\r[3] 2%\n[0] line\n[3] \r[3] 3%\r\n");
}

#[test]
fn a_reader_that_leaves_ends_the_job_quietly() {
    let (reader, writer) = io::pipe().unwrap();
    let job = Job::start_with(&mut Site::local().command(&["yes"]), Some(writer.into()));
    assert_eq!(BufReader::new(reader).lines().next().unwrap().unwrap(), "y");
    let outcome = job.finish();
    assert_eq!((outcome.status, &*outcome.err), (141, ""));
}

#[test]
fn output_that_cannot_be_written_fails_the_job() {
    let full = File::create("/dev/full").unwrap();
    let job = Job::start_with(&mut Site::local().command(&["echo"]), Some(full.into()));
    job.finish().assert_failed(1, "cannot write the job's output: No space left on device");
}

#[test]
fn a_stuck_reader_holds_the_ranks_back_but_not_the_end_of_the_job() {
    for site in Site::all() {
        let (reader, writer) = io::pipe().unwrap();
        let folder = tempfile::tempdir().unwrap();
        // Rank 3 fails a while after the others have begun to write.
        let script =
            "initialise; fence; on 3 && sleep 1 && exit 9; yes | head -c 9000000; touch written";
        let mut command = site.script(&[], script);
        let job = Job::start_with(command.current_dir(&folder), Some(writer.into()));
        until("output", || rustix::io::ioctl_fionread(&reader).unwrap() > 0);
        until("the ranks to end", || (0..4).all(|rank| job.process_of(rank).is_none()));
        assert!(!folder.path().join("written").exists());
        job.signal(Signal::INT);
        assert_eq!(job.finish().status, 9);
    }
}
