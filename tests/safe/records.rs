//! Datatypes of structs and of their fields, and buffers that are single values or temporaries.

use std::num::ParseIntError;

use bytemuck::{Pod, Zeroable};
use farside::{
    Active, Datatype, ErrorClass, Op, Passive, Record, Target, View, Window, cast, fields,
};
use num_complex::Complex32;

use crate::{in_jobs, refused, ring};

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable, Record)]
#[repr(C)]
struct Point(f64, [f64; 2]);

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable, Record)]
#[repr(C)]
struct Body {
    place: Point,
    spin: Complex32,
    id: u32,
    flags: [[u8; 2]; 2],
}

#[derive(Clone, Copy, Pod, Zeroable, Record)]
#[repr(transparent)]
struct Several<T, const N: usize>([T; N]);

fn body(id: u32) -> Body {
    Body {
        place: Point(id.into(), [0.5, 0.25]),
        spin: Complex32::new(1.0, id as f32),
        id,
        flags: [[1; 2]; 2],
    }
}

#[test]
fn derived_datatypes_are_those_that_one_would_write() {
    for (derived, written) in [
        (Point::datatype(), "contiguous(3, f64)"),
        (Several::<Point, 2>::datatype(), "contiguous(6, f64)"),
        (Body::datatype(), "struct([3, 1, 1, 4], [0, 24, 32, 36], [f64, c32, u32, u8])"),
        (fields!(Body { id }), "resized(0, 40, hindexed([1], [32], u32))"),
        (fields!(Body { spin, place.1, }), "resized(0, 40, struct([1, 2], [24, 8], [c32, f64]))"),
    ] {
        assert_eq!(derived.commit(), written.parse::<Datatype>().unwrap().commit(), "{written}");
    }
}

#[test]
fn a_field_of_many_structs_moves_and_is_updated_alone() {
    in_jobs(|world| {
        let ((previous, next), rank) = (ring(world), world.rank());
        let (id, spin) = (fields!(Body { id }).commit(), fields!(Body { spin }).commit());
        let mut bodies =
            Window::<Body, Active>::builder(world).over_vec([rank, rank + 10].map(body))?;
        let (mine, mut ids) = ([3, 4].map(body), [0_u32; 2]);
        bodies.fence(|epoch| {
            epoch.get(cast(&mut ids), Target::new(next, 0).layout(2, &id))?;
            epoch.accumulate(
                View::new(&mine, 2, &spin),
                Target::new(previous, 0).layout(2, &spin),
                Op::Sum,
            )
        })?;
        assert_eq!(ids, [next, next + 10]);
        let spun = |id, by: u32| Body { spin: body(id).spin + body(by).spin, ..body(id) };
        assert_eq!(bodies.local()?, [spun(rank, 3), spun(rank + 10, 4)]);
        Ok(())
    });
}

#[test]
fn an_op_combines_a_struct_only_if_its_numbers_have_one_type() {
    in_jobs(|world| {
        let (size, mut point, mut mixed) =
            (f64::from(world.size()), Point(1.0, [2.0, 3.0]), body(1));
        world.allreduce(&mut point, Op::Sum)?;
        assert_eq!(point, Point(size, [2.0 * size, 3.0 * size]));
        let error = world.allreduce(&mut mixed, Op::Sum).unwrap_err();
        assert!(
            error.class() == ErrorClass::Type
                && error.to_string().contains("Body has numbers of several")
        );

        let window = Window::<Complex32, Passive>::allocate(world, 1)?;
        window.lock_all(|epoch| {
            epoch.accumulate_now(&Complex32::I, (0, 0), Op::Sum)?;
            world.barrier()?;
            assert_eq!(
                epoch.fetch_and_op_now(Complex32::ZERO, (0, 0), Op::NoOp)?,
                Complex32::I * size as f32
            );
            assert_eq!(
                refused(epoch.compare_and_swap_now(Complex32::I, Complex32::I, (0, 0))),
                ErrorClass::Type
            );
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn what_is_computed_inside_an_epoch_may_change_as_soon_as_it_is_put() {
    const LENS: [usize; 4] = [1, 100, 5000, 300_000];
    in_jobs(|world| {
        let ((previous, next), total) = (ring(world), LENS.iter().sum());
        let (origins, targets) =
            (world.group().include(&[previous])?, world.group().include(&[next])?);
        let mut window = Window::<u64, Active>::builder(world).over_vec(vec![0; total])?;
        let fill = |put: &dyn Fn(&[u64], usize) -> farside::Result<()>| {
            let mut at = 0;
            LENS.iter().try_for_each(|&len| {
                let mut values = Vec::from_iter((at..at + len).map(|it| it as u64));
                put(&values, at)?;
                values.fill(u64::MAX);
                at += std::hint::black_box(values).len();
                Ok(())
            })
        };
        window.fence(|epoch| fill(&|values, at| epoch.put_copy(values, (next, at))))?;
        window.post_start(&origins, &targets, |epoch| {
            fill(&|values, at| epoch.accumulate_copy(values, (next, at), Op::Sum))
        })?;
        assert!(window.local()?.iter().copied().eq((0..total as u64).map(|it| 2 * it)));
        Ok(())
    });
}

#[derive(Debug, PartialEq)]
enum Own {
    Parse,
    Farside(ErrorClass, String),
}

impl From<ParseIntError> for Own {
    fn from(_: ParseIntError) -> Self {
        Self::Parse
    }
}

impl From<farside::Error> for Own {
    fn from(error: farside::Error) -> Self {
        Self::Farside(error.class(), error.to_string())
    }
}

#[test]
fn the_programs_own_error_leaves_every_epoch_in_good_order_and_ours_has_the_windows_name() {
    in_jobs(|world| {
        let (rank, all) = (world.rank(), world.group());
        let fail = |put: farside::Result<()>| Ok::<u8, Own>(put.map(|()| "x")?.parse()?);
        let mut active = Window::<u32, Active>::allocate(world, 2)?;
        assert_eq!(active.try_fence(|epoch| fail(epoch.put(&1, (rank, 0)))), Err(Own::Parse));
        assert_eq!(
            active.try_post_start(all, all, |epoch| fail(epoch.put(&2, (rank, 1)))),
            Err(Own::Parse)
        );
        assert_eq!(active.local()?, [1, 2]);

        let passive = Window::<u32, Passive>::allocate(world, 1)?;
        passive.set_name("tally");
        assert_eq!(
            passive.try_lock_all(|epoch| fail(epoch.accumulate(&1, (0, 0), Op::Sum))),
            Err(Own::Parse)
        );
        assert_eq!(
            passive.try_lock_shared(0, |epoch| fail(epoch.accumulate(&1, (0, 0), Op::Sum))),
            Err(Own::Parse)
        );
        let message =
            "on window `tally`: put to rank 0 covers bytes 4..8, but its window has 4 bytes".into();
        let outside = passive.try_lock_exclusive(0, |epoch| fail(epoch.put(&1, (0, 1))));
        assert_eq!(outside, Err(Own::Farside(ErrorClass::RmaRange, message)));
        assert_eq!(passive.into_vec()?, [if rank == 0 { 2 * world.size() } else { 0 }]);
        Ok(())
    });
}
