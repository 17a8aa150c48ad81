//! The datatypes of fields. [`Record`](trait@crate::Record) has those of whole structs.

/// The [`Datatype`](crate::Datatype) of some fields of a struct, in the order given. Its extent is the struct's
/// size, so `count` copies are those fields of `count` structs.
///
/// A field may be nested, as in `Body { position.x }`. Its type is a [`Record`](trait@crate::Record), or an
/// array of them.
///
/// ```
/// use bytemuck::{Pod, Zeroable};
/// use farside::{Active, Record, View, Window, cast, fields};
///
/// #[derive(Clone, Copy, Pod, Zeroable, Record)]
/// #[repr(C)]
/// struct Particle {
///     position: [f64; 3],
///     mass: f64,
///     id: u64,
/// }
///
/// farside::run(|world| {
///     let particles = [1.5, 2.5].map(|mass| Particle { position: [0.0; 3], mass, id: 7 });
///     let mass = fields!(Particle { mass }).commit();
///
///     let mut masses = Window::<f64, Active>::allocate(world, 2)?;
///     masses.fence(|epoch| epoch.put(cast(View::new(&particles, 2, &mass)), (world.rank(), 0)))?;
///     assert_eq!(masses.local()?, [1.5, 2.5]);
///     Ok(())
/// });
/// ```
#[macro_export]
macro_rules! fields {
    ($record:ty { $($($field:tt).+),+ $(,)? }) => {
        $crate::raw::fields_of::<$record>(
            &[$(::core::mem::offset_of!($record, $($field).+)),+],
            &[$($crate::raw::type_of_field(|record: &$record| record.$($field).+)),+],
        )
    };
}
