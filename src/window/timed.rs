//! Tells the profile of each operation. While there is one, all of them take the general path.

use farside_datatype::Buffer;

use super::Window;
use super::issue::Call;
use crate::plan::{Demand, Plan, Route};
use crate::profile::{Operation, Profile};
use crate::protocol::Request;
use crate::{Path, Result};

#[inline(never)]
pub fn issue(
    window: &Window,
    profile: &Profile,
    call: &Call<'_>,
    len: usize,
) -> Result<Option<Request>> {
    let (targets, Call { verb, target, .. }) = (&window.targets, call);
    let _call = targets.time(verb.name());
    let request = window.route(call, len)?;
    // A get from a cache takes no path.
    let Some(path) = call.path.get().filter(|_| len > 0) else { return Ok(request) };
    targets.time_next_flush(true);
    let origin = if verb.fetches() { call.sink } else { call.source };
    // Files and devices cannot come from `alloc_mem`, and NICs apply atomics by the window's own wish.
    let could_be_mapped = !window.backing.any_is_paged && !path.is_rdma();
    let operation = Operation {
        window: targets.id(),
        peer: targets.comm().group().member(target.rank),
        verb: *verb,
        len,
        sides: [origin.raw(), Buffer::new(std::ptr::null_mut(), target.count, target.layout)],
        path,
        is_own: target.rank == targets.comm().rank(),
        is_unmapped: path != Path::Mapped
            && could_be_mapped
            && targets.local(target.rank).is_some(),
    };
    profile.note_operation(&operation, || {
        let demand = Demand::between(*verb, len, origin.located(), (target.layout, target.count));
        let engine = &mut targets.runtime().hold_engine().engine;
        let plan =
            engine.find_target(targets.id(), target.rank).map(|id| engine.target(id).spec().plan);
        plan.unwrap_or(Plan::new(Route::Mapped, None)).reason(&demand, path)
    });
    Ok(request)
}
