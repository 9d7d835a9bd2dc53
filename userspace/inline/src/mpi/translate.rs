//! Finds a group's world ranks in time linear in the world's size.
//!
//! Open MPI's `MPI_Group_translate_ranks` searches the whole target group for each rank. Nearly every
//! communicator keeps the world's order or reverses it, so a few ranks at a time are looked for in a small window of
//! the world, which moves along with them.

const WINDOW: usize = 32;

/// The world rank of each of a group's `size` members, or a negative number for one outside the world.
/// `translate` gives the places of some of its ranks in a list of world ranks, or with none in the whole world.
pub fn in_windows(
    size: u32,
    world_size: u32,
    translate: impl Fn(&[i32], Option<&[i32]>) -> Vec<i32>,
) -> Vec<i32> {
    let ranks = Vec::from_iter(0..size as i32);
    let mut found = Vec::with_capacity(ranks.len());
    if ranks.len() > WINDOW {
        let mut world = Vec::from_iter(0..world_size as i32);
        if matches!(translate(&[0, 1], None)[..], [first, second] if second < first) {
            world.reverse();
        }
        for window in world.chunks(WINDOW) {
            let next = &ranks[found.len()..ranks.len().min(found.len() + WINDOW)];
            if !next.is_empty() {
                let places = translate(next, Some(window));
                found.extend(places.into_iter().map_while(|place| window.get(usize::try_from(place).ok()?)));
            }
        }
    }
    if found.len() < ranks.len() {
        found.extend(translate(&ranks[found.len()..], None));
    }
    found
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Translates as Open MPI does, and returns how many comparisons that took.
    fn check(members: &[i32], world_size: u32) -> usize {
        let (world, steps) = (Vec::from_iter(0..world_size as i32), Cell::new(0));
        let translate = |ranks: &[i32], window: Option<&[i32]>| {
            let search = |rank: &i32| {
                let mut target = window.unwrap_or(&world).iter().inspect(|_| steps.set(steps.get() + 1));
                target.position(|it| *it == members[*rank as usize]).map_or(-32766, |place| place as i32)
            };
            ranks.iter().map(search).collect()
        };
        assert_eq!(in_windows(members.len() as u32, world_size, translate), members);
        steps.get()
    }

    #[test]
    fn ordered_groups_take_linear_time_and_any_other_is_right() {
        const WORLD: i32 = 16384;
        let blocks = (0..WORLD).filter(|rank| rank % 128 < 5);
        for members in [Vec::from_iter(0..WORLD), (0..WORLD).rev().step_by(3).collect(), blocks.collect()] {
            assert!(check(&members, WORLD as u32) < 40 * WORLD as usize);
        }
        check(&Vec::from_iter((0..300).map(|rank| rank * 7 % 300)), 300);
        check(&[3, -32766, 1], 4);
    }
}
