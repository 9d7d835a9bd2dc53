//! Slurm's short forms for lists of nodes and of task counts.

/// No job has more nodes, so a longer list is a damaged one.
const MOST: usize = 1 << 17;

/// The names in a list such as `gpu[01-03,7],r[1-2]n[1-2],login`.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let mut in_brackets = false;
    let patterns = list.split(|it| {
        in_brackets = it == '[' || (in_brackets && it != ']');
        it == ',' && !in_brackets
    });
    let mut all = Vec::new();
    for mut pattern in patterns.filter(|pattern| !pattern.is_empty()) {
        let mut names = vec![String::new()];
        while let Some((text, rest)) = pattern.split_once('[') {
            let (ranges, rest) = rest.split_once(']')?;
            let numbers = numbers(ranges).filter(|numbers| numbers.len() <= MOST / names.len())?;
            let extend = |name| numbers.iter().map(move |number| format!("{name}{text}{number}"));
            (names, pattern) = (names.iter().flat_map(extend).collect(), rest);
        }
        all.extend(names.into_iter().map(|name| name + pattern));
        (all.len() <= MOST).then_some(())?;
    }
    Some(all)
}

fn numbers(ranges: &str) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, first, last) =
            (first.len().min(20), first.parse::<usize>().ok()?, last.parse::<usize>().ok()?);
        (last.checked_sub(first)? < MOST - numbers.len()).then_some(())?;
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

/// The count for the node with index `node`, in a list such as `4(x2),3`.
pub fn tasks_on(list: &str, mut node: u32) -> Option<u32> {
    for part in list.split(',') {
        let (count, repeats) =
            part.strip_suffix(')').and_then(|it| it.split_once("(x")).unwrap_or((part, "1"));
        match node.checked_sub(repeats.parse().ok()?) {
            Some(later) => node = later,
            None => return count.parse().ok(),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_padding_and_multiply() {
        let names = expand("gpu[08-10,7],r[1-2]n[1,3].x,login").unwrap().join(" ");
        assert_eq!(names, "gpu08 gpu09 gpu10 gpu7 r1n1.x r1n3.x r2n1.x r2n3.x login");
    }

    #[test]
    fn damaged_and_huge_lists_give_nothing() {
        for list in ["n[1-", "n[3-1]", "n[]", "n[a]", "n[0-18446744073709551615]", "a[1-9999]b[1-9999]"] {
            assert_eq!(expand(list), None, "{list}");
        }
    }

    #[test]
    fn task_counts_repeat() {
        assert_eq!([0, 1, 2, 3].map(|node| tasks_on("4(x2),3", node)), [Some(4), Some(4), Some(3), None]);
    }
}
