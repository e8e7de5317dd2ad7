//! The manual's examples run, and what it shows is what they print. Its Rust examples are doc tests.

use crate::command::Workspace;
use crate::common::parse;

fn pages() -> Vec<String> {
    let docs = std::fs::read_dir("docs").unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|suffix| suffix == "md")).chain(["README.md".into()]);
    pages.map(|path| std::fs::read_to_string(path).unwrap()).collect()
}

fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

fn arguments(line: &str) -> Option<&str> {
    let arguments = line.strip_prefix("lower ").or(line.strip_prefix("cargo run --bin lower -- "))?;
    arguments.split(['#', '>']).next()
}

#[test]
fn commands_work() {
    for page in pages() {
        let workspace = Workspace::new();
        blocks(&page, "sh")
            .flat_map(str::lines)
            .filter_map(arguments)
            .for_each(|arguments| drop(workspace.stdout(arguments)));
    }
}

#[test]
fn transcripts_are_current() {
    for page in pages() {
        for transcript in blocks(&page, "console").flat_map(|block| block.split("$ ").skip(1)) {
            let (line, shown) = transcript.split_once('\n').unwrap();
            let printed = match line.strip_prefix("cat ") {
                Some(file) => std::fs::read_to_string(file).unwrap(),
                None => {
                    Some(Workspace::new().run(arguments(line).unwrap())).map(|run| run.stdout + &run.stderr).unwrap()
                }
            };
            assert_eq!(printed.trim_end(), shown.trim_end(), "{line}");
        }
    }
}

#[test]
fn programs_parse_and_lower() {
    let pages = pages();
    let lowered: Vec<_> =
        pages.iter().flat_map(|page| blocks(page, "uf")).map(|text| parse(text).lower().unwrap()).collect();
    assert!(!lowered.is_empty());
}

#[test]
fn generated_pages_are_current() {
    let workspace = Workspace::new();
    let reference = workspace.stdout("ops --markdown");
    assert!(
        reference == std::fs::read_to_string("docs/operators.md").unwrap(),
        "run `lower ops --markdown > docs/operators.md`"
    );
}
