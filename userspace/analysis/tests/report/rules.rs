//! Rules files.

use weft_analysis::{Rules, analyse};

use crate::sketch::Sketch;

fn titles(text: &str) -> Vec<String> {
    let (mut run, mut rules) = (Sketch::new(2), Rules::default());
    run.recv(1, 0, 0, 700..1000);
    run.send(0, 1, 0, 1000..1000);
    rules.extend(text).unwrap();
    analyse(&run.trace.build(), &rules).unwrap().findings.into_iter().map(|finding| finding.title).collect()
}

#[test]
fn a_file_adds_changes_and_disables_rules() {
    let text = "[[rule]]\nkind = 'late_sender'\nenabled = false\n\n# Ours.\n[[rule]]\nkind = 'slow'\nproperty = 'call'\n\
        condition = \"name == 'MPI_R*' and not (mean < 0.2us or share > 2 * 20%)\"\nadvice = 'Ask.'\n";
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for text in [text, &windows] {
        assert_eq!(titles(text), ["rank 1 spends 30% of the run in MPI_Recv"]);
    }
    assert_eq!(
        titles("[[rule]]\nkind = 'late_sender'\ntitle = '{cost} at {site}'"),
        ["300 ns at solve (solver.c:88)"]
    );
    assert_eq!(titles(""), titles(Rules::BUILT_IN));
}

#[test]
fn formulas_mean_what_people_mean_by_them() {
    // The one wait is in MPI_Recv, and takes 300 ns, which is 30% of the run.
    for (condition, holds) in [
        ("5% < share < 99%", true),
        ("5% < share < 20%", false),
        ("40% < share < 99%", false),
        ("share > 20", true),
        ("share > 1", true),
        ("share < 20", false),
        ("20 < share <= 40", true),
        ("share < 1", true),
        ("share > 0.4", false),
        ("share > 200%", false),
        ("share * 100 > 20", true),
        ("count < 20", true),
        ("name == '*Recv'", true),
        ("name == 'M*_*v'", true),
        ("name == '*Send'", false),
        ("name == 'MPI_Rec?'", false),
        ("0.2\u{b5}s < mean < 0.4 \u{3bc}s", true),
    ] {
        let rule = format!(
            "[[rule]]\nkind = 'ours'\nproperty = 'call'\ncondition = \"{condition}\"\ntitle = '{{name}}'\nadvice = 'Ask.'"
        );
        assert_eq!(titles(&rule).contains(&"MPI_Recv".into()), holds, "{condition}");
    }
}

#[test]
fn single_brackets_are_told_to_be_double() {
    for (text, line) in [("[rule]\nkind = 'a'", 1), ("[[rule]]\nkind = 'a'\n[ rule ] # b\nkind = 'b'", 3)] {
        let error = Rules::default().extend(text).unwrap_err();
        assert!(error.line == line && error.cause.ends_with("write [[rule]]"), "{error}");
    }
}

#[test]
fn a_fault_gets_its_line_and_cause() {
    let faults = [
        ("condition = 'shaer > 1%'", "\"shaer\" is no variable"),
        ("condition = 'share >'", "ends where a number"),
        ("condition = '(share > 1'", "closing bracket"),
        ("condition = 'share 5'", "operator"),
        ("condition = 'name > 5'", "is a text"),
        ("confidence = 7", "from 0 to 1"),
        ("property = 'slowness'", "is no property"),
        ("title = '{rank} waits'", "is no placeholder"),
        ("advise = 'x'", "unknown field `advise`"),
        ("advice = \"open", "string"),
    ];
    for (line, cause) in faults {
        let error =
            Rules::default().extend(&format!("[[rule]]\r\nkind = 'late_sender'\r\n{line}\r\n")).unwrap_err();
        assert!(error.line == 3 && error.cause.contains(cause), "{line}: {error}");
    }
}
