//! A public item that has moved or been renamed keeps the path by which it was released.

use std::any::{Any, TypeId};

/// Asserts that each type is the same under the path before `=>` and the one after.
macro_rules! assert_same_types {
    ($($old:ty => $new:ty,)*) => {
        $(assert_eq!(TypeId::of::<$old>(), TypeId::of::<$new>(), stringify!($old));)*
    };
}

#[test]
fn the_tuner_is_still_in_analysis() {
    use weft_analysis::tune;
    assert_same_types! {
        tune::Choice => weft_tune::Choice,
        tune::Conclusion => weft_tune::Conclusion,
        tune::Journal => weft_tune::Journal,
        tune::JournalError => weft_tune::JournalError,
        tune::Measurement => weft_tune::Measurement,
        tune::Method => weft_tune::Method,
        tune::Objective => weft_tune::Objective,
        tune::Options => weft_tune::Options,
        tune::Outcome => weft_tune::Outcome,
        tune::Phase => weft_tune::Phase,
        tune::Plan => weft_tune::Plan,
        tune::PlanError => weft_tune::PlanError,
        tune::PlanModule => weft_tune::PlanModule,
        tune::PlanRegion => weft_tune::PlanRegion,
        tune::Rapl => weft_tune::Rapl,
        tune::RegionKey => weft_tune::RegionKey,
        tune::RegionTime => weft_tune::RegionTime,
        tune::Trial => weft_tune::Trial,
        tune::Why => weft_tune::Why,
        weft_analysis::compare::Curve => weft_tune::Curve,
    }
    assert_eq!(tune::MIN_RUNS, weft_tune::MIN_RUNS);
    #[expect(unused_imports, reason = "they are generic, so that they can be imported is the test")]
    use tune::{Program, tune};
}

#[test]
fn the_cluster_and_the_user_are_still_in_record() {
    use weft_record::{cluster, user};
    assert_same_types! {
        cluster::Door => weft_cluster::RankListener,
        cluster::Job => weft_cluster::Job,
        cluster::Meeting => weft_cluster::RendezvousDir,
        cluster::Member => weft_cluster::RecorderClient,
        cluster::Missed => weft_cluster::Missed,
        user::Invoker => weft_host::user::Invoker,
        weft_record::Error => weft_host::Error,
    }
    assert_eq!(user::as_invoker(|| Ok(7)).unwrap(), 7);
}

#[test]
fn top_and_safe_names_are_still_in_report() {
    assert_same_types! {
        weft_report::top::Snapshot => weft_live::top::Snapshot,
        weft_report::top::Watch => weft_live::top::Watch,
    }
    assert_eq!(weft_report::safe.type_id(), weft_analysis::names::safe.type_id());
    assert_eq!(weft_report::fit.type_id(), weft_analysis::names::fit.type_id());
}

#[test]
fn the_models_results_keep_their_first_names() {
    assert_same_types! {
        weft_model::Meeting<'static> => weft_model::SyncInterval<'static>,
        weft_model::Need => weft_model::Dependency,
    }
}

#[test]
fn the_handshake_keeps_its_first_names() {
    use weft_ebpf_probes::handshake::*;
    assert_eq!((TRIPWIRE_BYTES, TRIPWIRE_TARGET), (TRAMPOLINE_BYTES, TRAMPOLINE_TARGET));
}
