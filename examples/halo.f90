! A 3-D stencil whose ranks get their ghost layers straight from their neighbours' faces. Each ghost layer is an
! array section, which Farside fills in place.
!
!   mpifort -O2 halo.f90 -o halo && mpiexec -n 4 ./halo [CELLS_PER_SIDE [STEPS]]
!
! The grid is periodic and starts as one wave, which a step only scales. So every cell has a known
! final value, and the program checks them all.
program halo
  use, intrinsic :: iso_c_binding, only: c_f_pointer, c_ptr
  use, intrinsic :: iso_fortran_env, only: dp => real64
  use mpi_f08
  implicit none

  integer, parameter :: AXES = 3, LOW = 1, HIGH = 2
  ! One period of a wave, in which a cell's two neighbours add up to the cell itself.
  real(dp), parameter :: WAVE(0:5) = [2, 1, -1, -2, -1, 1]
  ! A step adds to a cell this much of each of its six neighbours, and keeps KEPT of its own value.
  real(dp), parameter :: SPREAD = 0.001_dp, KEPT = 0.994_dp

  real(dp), pointer, contiguous, asynchronous :: memory(:), fields(:, :, :, :)
  integer :: n, steps, ranks, rank, dims(AXES), corner(AXES), neighbour(2, AXES), axis, step, now, wrong
  integer(MPI_ADDRESS_KIND) :: cells
  real(dp) :: started, seconds
  type(MPI_Datatype) :: inner(2, AXES)
  type(MPI_Comm) :: grid
  type(MPI_Win) :: win
  type(c_ptr) :: base

  call MPI_Init()
  n = argument(1, default=24)
  steps = argument(2, default=500)
  if (n <= 0 .or. mod(n, size(WAVE)) /= 0) error stop 'the cells per side must be a positive multiple of 6'
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)
  dims = 0
  call MPI_Dims_create(ranks, AXES, dims)
  call MPI_Cart_create(MPI_COMM_WORLD, AXES, dims, [.true., .true., .true.], .false., grid)
  call MPI_Comm_rank(grid, rank)
  call MPI_Cart_coords(grid, rank, AXES, corner)
  corner = corner*n
  do axis = 1, AXES
    call MPI_Cart_shift(grid, axis - 1, 1, neighbour(LOW, axis), neighbour(HIGH, axis))
    inner(:, axis) = [face(axis, 1), face(axis, n)]
  end do

  ! Steps alternate between two fields, so the gets of one step never meet the writes of the same.
  cells = (n + 2_MPI_ADDRESS_KIND)**AXES
  call MPI_Win_allocate(2*cells*8, 8, MPI_INFO_NULL, grid, base, win)
  call c_f_pointer(base, memory, [2*cells])
  fields(0:n + 1, 0:n + 1, 0:n + 1, 0:1) => memory
  fields(1:n, 1:n, 1:n, 0) = initial()

  started = MPI_Wtime()
  do step = 0, steps - 1
    now = mod(step, 2)
    call MPI_Win_fence(MPI_MODE_NOPRECEDE, win)
    call fill(fields(0, 1:n, 1:n, now), LOW, 1)
    call fill(fields(1:n, 0, 1:n, now), LOW, 2)
    call fill(fields(1:n, 1:n, 0, now), LOW, 3)
    call fill(fields(n + 1, 1:n, 1:n, now), HIGH, 1)
    call fill(fields(1:n, n + 1, 1:n, now), HIGH, 2)
    call fill(fields(1:n, 1:n, n + 1, now), HIGH, 3)
    call MPI_Win_fence(MPI_MODE_NOSUCCEED, win)
    call relax(fields(:, :, :, now), fields(:, :, :, 1 - now))
  end do
  seconds = MPI_Wtime() - started

  wrong = count(.not. abs(fields(1:n, 1:n, 1:n, mod(steps, 2)) - (KEPT + AXES*SPREAD)**steps*initial()) < 1e-11_dp)
  call MPI_Allreduce(MPI_IN_PLACE, wrong, 1, MPI_INTEGER, MPI_SUM, grid)
  if (rank == 0) print '("halo: ", i0, " x ", i0, " x ", i0, " ranks of ", i0, "^3 cells, ", i0, " steps in", f8.4, &
    &" s, ", i0, " cells wrong")', dims, n, steps, seconds, wrong

  do axis = 1, AXES
    call MPI_Type_free(inner(LOW, axis))
    call MPI_Type_free(inner(HIGH, axis))
  end do
  call MPI_Win_free(win)
  call MPI_Comm_free(grid)
  call MPI_Finalize()
  if (wrong /= 0) stop 1

contains

  ! Starts to fill a ghost layer from the nearest face of the neighbour at that end of the axis.
  subroutine fill(ghost, end, axis)
    real(dp), asynchronous :: ghost(:, :)
    integer, intent(in) :: end, axis
    call MPI_Get(ghost, size(ghost), MPI_REAL8, neighbour(end, axis), now*cells, 1, inner(LOW + HIGH - end, axis), win)
  end subroutine

  ! The cells of one plane across `axis`, without their edges.
  type(MPI_Datatype) function face(axis, plane)
    integer, intent(in) :: axis, plane
    logical :: across(AXES)
    across = [1, 2, 3] == axis
    call MPI_Type_create_subarray(AXES, [n, n, n] + 2, merge(1, n, across), merge(plane, 1, across), &
                                  MPI_ORDER_FORTRAN, MPI_REAL8, face)
    call MPI_Type_commit(face)
  end function

  subroutine relax(old, new)
    real(dp), intent(in) :: old(0:, 0:, 0:)
    real(dp), intent(inout) :: new(0:, 0:, 0:)
    new(1:n, 1:n, 1:n) = KEPT*old(1:n, 1:n, 1:n) + SPREAD*(old(:n - 1, 1:n, 1:n) + old(2:, 1:n, 1:n) &
      + old(1:n, :n - 1, 1:n) + old(1:n, 2:, 1:n) + old(1:n, 1:n, :n - 1) + old(1:n, 1:n, 2:))
  end subroutine

  function initial()
    real(dp), allocatable :: initial(:, :, :)
    integer :: x, y, z
    initial = reshape([(((product(WAVE(mod(corner + [x, y, z], size(WAVE)))), x=1, n), y=1, n), z=1, n)], [n, n, n])
  end function

  integer function argument(place, default)
    integer, intent(in) :: place, default
    character(20) :: text
    argument = default
    call get_command_argument(place, text)
    if (text /= '') read (text, *) argument
  end function
end program
