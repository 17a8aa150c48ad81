//! `farside explain`: the path that a pair of datatypes takes on each route, and why.

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use farside::raw::{Buffer, Demand, LaneCosts, Plan, Route, Settings, Update, Verb, forecast};
use farside::{Datatype, Layout, Op};
use farside_fabric::transport::Eager;

use crate::table;

/// Messages are counted one by one, so only up to this many.
const MAX_COUNTED: u64 = 1 << 20;
const UNCOUNTED: &str = "many";

/// Where a target may be.
struct Situation {
    name: &'static str,
    route: Route,
    over_rails: bool,
    /// Whether it is a neighbour that is in no call, while its origin has a passive epoch.
    computes: bool,
}

const fn same_host(name: &'static str, route: Route, computes: bool) -> Situation {
    Situation { name, route, over_rails: false, computes }
}

const fn other_host(name: &'static str, route: Route) -> Situation {
    Situation { name, route, over_rails: true, computes: false }
}

const fn net(emulated: bool, eager: Eager) -> Route {
    Route::Net(LaneCosts { emulated, eager })
}

const SITUATIONS: [Situation; 7] = [
    same_host("same host, allocated", Route::Mapped, false),
    same_host("same host, own memory", Route::CrossMemory, false),
    other_host("other host, tcp", net(true, Eager::OFI_TCP)),
    other_host("other host, RDMA", net(false, Eager { write: 0, read: 0 })),
    same_host("same host, computing", Route::CrossMemory, true),
    other_host("other host, UCX tcp", net(true, Eager::UCX_TCP)),
    other_host("other host, dynamic", Route::Messages),
];

#[derive(Clone, Copy, clap::ValueEnum)]
enum Operation {
    Put,
    Get,
    Accumulate,
    GetAccumulate,
}

/// Show the path that a pair of datatypes takes, and why
///
/// A datatype is a primitive such as f64 or MPI_DOUBLE, or a constructor such as
/// 'vector(1024,1,2,f64)'. `farside run --stats` prints a job's costliest pairs in this form.
/// FARSIDE_DENSITY_THRESHOLD and FARSIDE_MAX_MSG_SIZE apply as they do in a job.
#[derive(clap::Args)]
pub struct Options {
    /// The origin's datatype
    origin: String,
    /// The target's datatype
    target: String,
    /// Copies of the origin's datatype
    #[arg(long, value_name = "N", default_value_t = 1)]
    origin_count: usize,
    /// Copies of the target's datatype [default: as many as hold the origin's data]
    #[arg(long, value_name = "N")]
    target_count: Option<usize>,
    /// The operation
    #[arg(long, value_enum, default_value = "put")]
    verb: Operation,
}

pub fn show(options: Options) -> Result<ExitCode> {
    let settings = Settings::from_environment()?.0;
    let (ours, theirs) = (commit("origin", &options.origin)?, commit("target", &options.target)?);
    let origin = side("origin", &ours, options.origin_count)?;
    let enough = origin.len().div_ceil(theirs.size().max(1));
    let target = side("target", &theirs, options.target_count.unwrap_or(enough))?;
    let (len, room) = (origin.len(), target.len());
    ensure!(len <= room, "the origin has {len} bytes, but the target describes only {room}");

    let sides =
        [("origin", origin), ("target", target)].map(|(name, Buffer { count, layout, .. })| {
            let [count, size, blocks, density] =
                [count, count * layout.size(), layout.blocks(count), layout.density(count)]
                    .map(|n| n.to_string());
            [name.into(), count, size, blocks, density, layout.to_string()]
        });
    let verb = verb(options.verb, &theirs)?;
    let [origin_density, target_density] =
        [origin, target].map(|side| Demand::density(side.layout, side.count));
    let routes = SITUATIONS.map(|Situation { name, route, over_rails, computes }| {
        let plan = Plan::new(route, settings.density_threshold);
        let demand = Demand {
            origin_density,
            target_density,
            wakes_target: computes,
            awaits_lock: false,
            ..Demand::block(verb, len)
        };
        let path = plan.path(&demand);
        let largest = settings.max_msg_size.unwrap_or(usize::MAX);
        let messages = forecast(verb, path, [origin, target], over_rails, largest, MAX_COUNTED);
        let messages = messages.map_or(UNCOUNTED.into(), |count| count.to_string());
        [name.into(), path.to_string(), messages, plan.reason(&demand, path)]
    });
    println!(
        "{}",
        table::render(["side", "count", "size", "blocks", "density", "canonical layout"], &sides)
    );
    print!("{}", table::render(["route", "path", "messages", "why"], &routes));
    println!(
        "\nMessages are those that carry the data of one {} over one rail. A neighbour on its own memory\n\
         is computing if it is in no call while its origin holds a lock. A region of a dynamic window\n\
         on the same host is allocated if it is from alloc_mem, and otherwise own memory. On another host\n\
         it is like any window once its origin has leased it, after about 128 KiB. Up to 8 KiB follow a\n\
         lock request as a message.",
        verb.name()
    );
    if routes.iter().any(|[_, _, messages, _]| messages == UNCOUNTED) {
        println!("Where they are more than {MAX_COUNTED}, they are not counted.");
    }
    Ok(ExitCode::SUCCESS)
}

fn commit(name: &str, text: &str) -> Result<Layout> {
    let datatype: Datatype =
        text.parse().with_context(|| format!("the {name}'s datatype `{text}`"))?;
    Ok(datatype.commit())
}

fn side<'a>(name: &str, layout: &'a Layout, count: usize) -> Result<Buffer<'a>> {
    ensure!(
        layout.span(count).is_some() && layout.size().checked_mul(count).is_some(),
        "{count} copies of the {name}'s datatype overflow 64-bit offsets"
    );
    Ok(Buffer::new(std::ptr::null_mut(), count, layout))
}

fn verb(operation: Operation, target: &Layout) -> Result<Verb> {
    let update = || {
        let primitive = target.primitive().context("an accumulate needs elements of one type")?;
        anyhow::Ok(Update { op: Op::Replace, primitive })
    };
    Ok(match operation {
        Operation::Put => Verb::Put,
        Operation::Get => Verb::Get,
        Operation::Accumulate => Verb::Accumulate(update()?),
        Operation::GetAccumulate => Verb::GetAccumulate(update()?),
    })
}
