//! weft's pages and Perfetto's UI, in headless Chromium.

use std::path::Path;
use std::time::Duration;

use crate::{Cmd, root};

const LIMIT: Duration = Duration::from_secs(300);

/// Opens `page`, runs `script` as `tools/page-shot` does, and prints its result. It fails if the page logs an error or
/// makes a request. The screenshot goes beside the page.
pub fn browse(page: &Path, script: &str) -> Cmd {
    Cmd::new("node")
        .arg(root().join("tools/page-shot"))
        .args([page, &page.with_extension("png")])
        .arg(script)
        .timeout(LIMIT)
}

/// Follows the link of `weft open trace` in the real Perfetto UI, and prints what that shows: `groups`, from the top,
/// with whether each is open; the `rows` of the summary; its `notes`; and how many `slices` each category has.
pub fn open_in_perfetto(trace: &Path, screenshot: &Path) -> Cmd {
    const SCRIPT: &str = "
        const rows = async (sql) => {
          const found = [];
          for (const it = (await app.trace.engine.query(sql)).iter({}); it.valid(); it.next()) found.push([it.get('a'), Number(it.get('b'))]);
          return found;
        };
        const groups = app.trace.workspace.children;
        return {
          groups: groups.map((group) => [group.name, group.expanded]),
          rows: groups.find((group) => group.name === 'Summary').children.map((row) => row.name),
          notes: (await rows(`select s.name a, 0 b from slice s join track t on t.id = track_id where t.name = 'note'`)).map(([text]) => text),
          slices: Object.fromEntries(await rows('select category a, count(*) b from slice where category is not null group by 1')),
        };";
    let isolated = Cmd::new("unshare").args(["--net", "sh", "-ec", "ip link set lo up; exec \"$@\"", "sh"]);
    let node = Cmd::new("node").arg(root().join("tools/perfetto-open")).arg(screenshot).arg(SCRIPT);
    isolated.wrap(node.wrap(Cmd::weft(["open"]).arg(trace))).timeout(LIMIT)
}

/// Fetches Perfetto's UI unless it is here. [`open_in_perfetto`] has no network to do that.
pub fn fetch_perfetto() -> Cmd {
    let module = root().join("tools/perfetto-dist.cjs");
    Cmd::new("node").args(["-e", "require(process.argv[1]).perfettoDist()"]).arg(module).timeout(LIMIT)
}
