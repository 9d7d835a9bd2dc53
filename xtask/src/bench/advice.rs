//! Whether advice is true: records a program, applies its first action, and runs it again.

use anyhow::{Result, ensure};
use weft_tests::{Fields, Lab, Remedy};

use super::Bench;
use super::measure::Samples;

pub fn run(bench: &Bench) -> Result<()> {
    let (lab, mut wrong) = (Lab::new(), Vec::new());
    println!("\nGains in ms, median of {} rounds. The rerun compares untraced runs.", bench.rounds);
    println!(
        "  {:18}  {:11}  first  predicted  rerun   error  in interval  twins with no action",
        "cause", "action"
    );
    for remedy in Remedy::ALL.into_iter().take(if bench.quick { 1 } else { usize::MAX }) {
        let [mut predicted, mut gained] = <[Samples; 2]>::default();
        let [mut first, mut held, mut quiet] = [0; 3];
        for _ in 0..bench.rounds {
            let gain_ns = remedy.time(&lab, false) - remedy.time(&lab, true);
            let [planted, mended] = [false, true].map(|is_mended| remedy.record(&lab, is_mended));
            let action = &planted.report()["actions"][0].clone();
            gained.0.push(gain_ns / 1e6);
            if action["kind"] == remedy.kind && action.text("text").contains(remedy.words) {
                first += 1;
                predicted.0.push(action.float("gain_ns") / 1e6);
                held += u32::from((action.float("low_ns")..=action.float("high_ns")).contains(&gain_ns));
            } else {
                wrong.push(planted.text());
            }
            match mended.report().rows("actions") {
                [] => quiet += 1,
                [action, ..] => eprintln!("    mended {}: {}", remedy.cause, action.text("text")),
            }
        }
        let [predicted, gained] =
            [predicted, gained].map(|it| if it.0.is_empty() { f64::NAN } else { it.median() });
        let [first, held, quiet] = [first, held, quiet].map(|count| format!("{count}/{}", bench.rounds));
        let (Remedy { cause, kind, .. }, error) = (remedy, 100.0 * (predicted / gained - 1.0));
        println!(
            "  {cause:18}  {kind:11}  {first:>5}  {predicted:9.0}  {gained:5.0}  {error:+5.1}%  {held:>11}  {quiet:>20}"
        );
    }
    ensure!(wrong.is_empty(), "{} runs had another first action, such as:\n{}", wrong.len(), wrong[0]);
    Ok(())
}
