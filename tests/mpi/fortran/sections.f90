! Random array sections as buffers. Each call is made twice: on sections, and on contiguous copies of them,
! which Fortran's own assignment puts back. The whole arrays must then be equal.
program sections
  use, intrinsic :: iso_c_binding
  use mpi_f08
  use checks
  implicit none
  type(MPI_Comm), parameter :: WORLD = MPI_COMM_WORLD
  integer, parameter :: SIDE = 12, CELLS = SIDE**3, CALLS = 19
  integer, target, asynchronous :: source(SIDE, SIDE, SIDE), dest(SIDE, SIDE, SIDE)
  integer, pointer, asynchronous :: exposed(:)
  integer :: rank, ranks, left, right, round
  ! All ranks draw the same numbers from the first, and each its own from the second.
  integer(8) :: shared = 1, own
  character(200) :: folder
  type(MPI_Comm) :: ring
  type(MPI_File) :: file
  type(MPI_Win) :: win
  type(c_ptr) :: base

  call MPI_Init()
  call MPI_Comm_rank(WORLD, rank)
  call MPI_Comm_size(WORLD, ranks)
  left = modulo(rank - 1, ranks)
  right = modulo(rank + 1, ranks)
  own = 7 + rank
  call MPI_Win_allocate(4_8*CELLS, 4, MPI_INFO_NULL, WORLD, base, win)
  call c_f_pointer(base, exposed, [CELLS])
  call MPI_Cart_create(WORLD, 1, [ranks], [.true.], .false., ring)
  call get_command_argument(1, folder)
  call MPI_File_open(WORLD, trim(folder)//'/file  ', MPI_MODE_CREATE + MPI_MODE_RDWR + MPI_MODE_DELETE_ON_CLOSE, &
                     MPI_INFO_NULL, file)
  call MPI_File_set_errhandler(file, MPI_ERRORS_ARE_FATAL)
  call MPI_File_set_view(file, 4_8*CELLS*rank, MPI_INTEGER, MPI_INTEGER, 'external32', MPI_INFO_NULL)
  do round = 0, 12*CALLS - 1
    call compare(mod(round, CALLS))
  end do
  call components
  call no_copy_is_made
  call the_rest_stays_the_programs
  call refusals
  call MPI_File_close(file)
  call MPI_Win_free(win)
  call finish
contains
  integer function below(state, limit)
    integer(8), intent(inout) :: state
    integer, intent(in) :: limit
    state = mod(state*48271, 2147483647_8)
    below = int(mod(state/16, int(limit, 8)))
  end function

  ! A section of at least `least` elements, in which an axis may be whole, single, strided or reversed.
  function section_of(array, least) result(section)
    integer, target, intent(in) :: array(:, :, :)
    integer, intent(in) :: least
    integer, pointer :: section(:, :, :)
    integer :: axis, ends(3, 3), step
    do
      do axis = 1, 3
        step = 1 + below(own, 3)
        select case (below(own, 5))
        case (0); ends(:, axis) = [1, SIDE, 1]
        case (1); ends(:, axis) = [step, step, 1]
        case (2); ends(:, axis) = [SIDE - below(own, 4), 1, -step]
        case default; ends(:, axis) = [1 + below(own, 4), SIDE - below(own, 4), step]
        end select
      end do
      section => array(ends(1, 1):ends(2, 1):ends(3, 1), ends(1, 2):ends(2, 2):ends(3, 2), ends(1, 3):ends(2, 3):ends(3, 3))
      if (size(section) >= least) exit
    end do
  end function

  subroutine compare(which)
    integer, intent(in) :: which
    integer, pointer :: from(:, :, :), to(:, :, :)
    integer, allocatable, asynchronous :: from_copy(:, :, :), to_copy(:, :, :)
    integer :: expected(SIDE, SIDE, SIDE), initial(SIDE, SIDE, SIDE), window(CELLS), count, i
    integer(MPI_ADDRESS_KIND) :: lower, extent
    type(MPI_Datatype) :: datatype
    character(40) :: what
    select case (below(shared, 4))
    case (0); call MPI_Type_vector(2, 1 + below(shared, 2), 3, MPI_INTEGER, datatype)
    case (1); call MPI_Type_indexed(2, [1, 2], [4, 1], MPI_INTEGER, datatype)
    case default; call MPI_Type_contiguous(1 + below(shared, 2), MPI_INTEGER, datatype)
    end select
    call MPI_Type_commit(datatype)
    call MPI_Type_get_extent(datatype, lower, extent)
    count = below(shared, 13)
    from => section_of(source, int(lower + extent*(count + 1)*ranks)/4)
    to => section_of(dest, int(lower + extent*(count + 1)*ranks)/4)
    source = reshape([(i + 10000*rank, i=1, CELLS)], shape(source))
    initial = -source
    dest = initial
    from_copy = from
    to_copy = to
    call communicate(which, from_copy, to_copy, count, datatype)
    to = to_copy
    expected = dest
    window = exposed
    dest = initial
    call communicate(which, from, to, count, datatype)
    write (what, '(a, i0, a, i0)') 'call ', which, ' in round ', round
    call check(all(dest == expected) .and. all(exposed == window), trim(what))
    call MPI_Type_free(datatype)
  end subroutine

  subroutine communicate(which, from, to, count, datatype)
    integer, intent(in) :: which, count
    integer, asynchronous :: from(:, :, :), to(:, :, :)
    type(MPI_Datatype), intent(in) :: datatype
    type(MPI_Request) :: pending(2)
    type(MPI_Status) :: status
    integer :: i, counts(ranks), places(ranks), got, bytes
    integer(MPI_ADDRESS_KIND) :: position
    counts = count
    places = [((ranks - i)*(count + 1), i=1, ranks)]
    pending = MPI_REQUEST_NULL
    exposed = [(3*i + rank, i=1, CELLS)]
    call MPI_Win_fence(0, win)
    select case (which)
    case (0)
      call MPI_Sendrecv(from, count, datatype, right, 0, to, count + 1, datatype, left, 0, WORLD, status)
      call MPI_Get_count(status, datatype, got)
      call check(got == count, 'the count of a receive')
    case (1)
      call MPI_Irecv(to, int(count, 8), datatype, left, 0, WORLD, pending(1))
      call MPI_Isend(from, count, datatype, right, 0, WORLD, pending(2))
    case (2)
      call MPI_Recv_init(to, count, datatype, left, 0, WORLD, pending(1))
      call MPI_Send_init(from, count, datatype, right, 0, WORLD, pending(2))
      call MPI_Startall(2, pending)
    case (3); call MPI_Put(from, count, datatype, right, 5_8, count, datatype, win)
    case (4); call MPI_Get(to, count, datatype, right, 5_8, count, datatype, win)
    case (5); call MPI_Get_accumulate(from, count, datatype, to, count, datatype, right, 0_8, count, datatype, MPI_SUM, win)
    case (6); call MPI_Ibcast(to, count, datatype, ranks - 1, WORLD, pending(1))
    case (7); call MPI_Gather(from, count, datatype, to, count, datatype, 0, WORLD)
    case (8); call MPI_Ialltoall(from, count, datatype, to, count, datatype, WORLD, pending(1))
    case (9); call MPI_Iallgatherv(from, count, datatype, to, counts, places, datatype, WORLD, pending(1))
    case (10); call MPI_Scatterv(from, counts, places, datatype, to, count, datatype, 0, WORLD)
    case (11)
      call MPI_Alltoallw(from, counts, 4*places, [(MPI_INTEGER, i=1, ranks)], to, counts, 4*places, &
                         [(MPI_INTEGER, i=1, ranks)], WORLD)
    case (12); call MPI_Ireduce(from, to, count, datatype, MPI_SUM, 0, WORLD, pending(1))
    case (13); call MPI_Scan(MPI_IN_PLACE, to, count, datatype, MPI_SUM, WORLD)
    case (14); call MPI_Reduce_scatter(from, to, counts, datatype, MPI_SUM, WORLD)
    case (15)
      call MPI_Allreduce_init(from, to, count, datatype, MPI_SUM, WORLD, MPI_INFO_NULL, pending(1))
      call MPI_Start(pending(1))
      call MPI_Wait(pending(1), MPI_STATUS_IGNORE)
      from = from + 1
      call MPI_Start(pending(1))
    case (16)
      position = 4
      call MPI_Type_size(datatype, bytes)
      call MPI_Pack_external('external32', from, count, datatype, to, 4_8 + count*bytes, position)
    case (17); call MPI_Neighbor_alltoall(from, count, datatype, to, count, datatype, ring)
    case (18)
      call MPI_File_write_at_all(file, 0_8, from, count, datatype, status)
      call MPI_Get_count(status, datatype, got)
      call check(got == count, 'the count of a write')
      call MPI_File_iread_at(file, 0_8, to, count, datatype, pending(1))
    end select
    call MPI_Waitall(2, pending, MPI_STATUSES_IGNORE)
    do i = 1, 2
      if (pending(i) /= MPI_REQUEST_NULL) call MPI_Request_free(pending(i))
    end do
    call MPI_Win_fence(0, win)
  end subroutine

  subroutine components
    type particle
      real(8) :: mass
      integer :: number
      character(3) :: name
    end type
    type(particle) :: particles(4)
    type(particle), asynchronous :: others(4)
    type(MPI_Datatype) :: fields, record
    character(8) :: names
    integer :: i
    particles = [(particle(i, 10*i, 'abc'), i=1, 4)]
    call MPI_Sendrecv(particles(4:1:-1)%number, 4, MPI_INTEGER, 0, 0, dest(1, :, 1), 4, MPI_INTEGER, 0, 0, &
                      MPI_COMM_SELF, MPI_STATUS_IGNORE)
    call check(all(dest(1, :4, 1) == [40, 30, 20, 10]), 'a component')
    ! Each number spans two elements.
    call MPI_Sendrecv(particles%name(2:3), 2, MPI_INTEGER, 0, 0, names, 2, MPI_INTEGER, 0, 0, MPI_COMM_SELF, &
                      MPI_STATUS_IGNORE)
    call check(names == 'bcbcbcbc', 'substrings')

    call MPI_Type_create_struct(3, [1, 1, 3], [0_8, 8_8, 12_8], [MPI_REAL8, MPI_INTEGER, MPI_CHARACTER], fields)
    call MPI_Type_create_resized(fields, 0_8, 16_8, record)
    call MPI_Type_commit(record)
    others = particle(0, 0, '')
    exposed(20) = 5
    dest(1, :, 1) = 2
    call MPI_Win_fence(0, win)
    call MPI_Put(particles(1:3:2), 2, record, right, 0_8, 2, record, win)
    call MPI_Fetch_and_op(dest(1, 1:3, 1), dest(1, 4:6, 1), MPI_INTEGER, right, 19_8, MPI_SUM, win)
    call MPI_Win_fence(0, win)
    call MPI_Get(others(4:1:-3), 2, record, right, 0_8, 2, record, win)
    call MPI_Win_fence(0, win)
    call check(all(others%number == [30, 0, 0, 10]) .and. others(1)%name == 'abc', 'records')
    call check(all([exposed(20), dest(1, 4:5, 1)] == [7, 5, 2]), 'the first element of a section')
    call MPI_Type_free(fields)
    call MPI_Type_free(record)
  end subroutine

  ! A persistent send reads its buffer when it starts, and a receive fills its own with no call on its request.
  subroutine no_copy_is_made
    type(MPI_Request) :: both(2)
    integer :: i
    call MPI_Send_init(source(2, 1:4, 1:3:2), 8, MPI_INTEGER, 0, 0, MPI_COMM_SELF, both(1))
    call MPI_Irecv(dest(1:8:2, 3, 1:2), 8, MPI_INTEGER, 0, 0, MPI_COMM_SELF, both(2))
    call MPI_Request_free(both(2))
    ! More shapes than are remembered.
    do i = 2, 100
      call MPI_Send(source(1, :, :), i, MPI_INTEGER, MPI_PROC_NULL, 0, WORLD)
    end do
    source = 77
    call MPI_Start(both(1))
    call MPI_Wait(both(1), MPI_STATUS_IGNORE)
    call MPI_Sendrecv_replace(i, 1, MPI_INTEGER, 0, 0, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE)
    call check(all(dest(1:8:2, 3, 1:2) == 77), 'the layout of a section outlives its call')
    call MPI_Request_free(both(1))
  end subroutine

  subroutine the_rest_stays_the_programs
    type(MPI_Request) :: request
    integer :: i
    dest = 0
    call MPI_Iallgatherv(source, 1, MPI_INTEGER, dest(1:3, :, 1), [(1, i=1, ranks)], [(2*i, i=1, ranks)], &
                         MPI_INTEGER, WORLD, request)
    dest(1, 1, 1) = 5
    call MPI_Wait(request, MPI_STATUS_IGNORE)
    call check(dest(1, 1, 1) == 5 .and. dest(3, 1, 1) == 77, 'an element that the call does not write')
  end subroutine

  subroutine refused(code, words)
    integer, intent(in) :: code
    character(*), intent(in) :: words
    character(MPI_MAX_ERROR_STRING) :: text
    integer :: length
    call MPI_Error_string(code, text, length)
    call check(index(text, words) > 0, trim(text))
  end subroutine

  subroutine refusals
    type(MPI_Win) :: other
    integer :: code
    call MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN)
    call MPI_Send(source(1, 1:3, 1), 4, MPI_INTEGER, right, 0, WORLD, code)
    call refused(code, 'MPI_Send: 4 copies of the datatype cover bytes 0..16, but the array section has 12')
    call MPI_Allreduce(source, dest(1, 1:3, 1), 4, MPI_INTEGER, MPI_SUM, WORLD, code)
    call refused(code, 'but the array section has 12 (MPI_ERR_BUFFER)')
    call MPI_Send(source(1:0, :, 1), 1, MPI_INTEGER, right, 0, WORLD, code)
    call refused(code, 'but the array section has 0')
    call MPI_Send(source(1, 1:3, 1), -1, MPI_INTEGER, right, 0, WORLD, code)
    call refused(code, 'MPI_ERR_COUNT')
    call MPI_Win_create(dest(1, :, 1), 8_8, 4, MPI_INFO_NULL, WORLD, other, code)
    call refused(code, 'MPI_Win_create: the memory must be contiguous')
    ! Only the root's buffer has to have room.
    if (rank == 0) then
      call MPI_Reduce(source, dest, 4, MPI_INTEGER, MPI_SUM, 0, WORLD, code)
    else
      call MPI_Reduce(source, dest(1, 1:2, 1), 4, MPI_INTEGER, MPI_SUM, 0, WORLD, code)
    end if
    call check(code == MPI_SUCCESS, 'a buffer that is ignored')
    call MPI_Exscan(source, dest(1, 1:merge(2, 4, rank == 0), 1), 4, MPI_INTEGER, MPI_SUM, WORLD, code)
    call check(code == MPI_SUCCESS, 'the result of the first rank in an exclusive scan')
    call MPI_Win_create(dest(1:0, :, 1), 0_8, 4, MPI_INFO_NULL, WORLD, other, code)
    call check(code == MPI_SUCCESS, 'a window on a section with no elements')
    call MPI_Win_free(other)
  end subroutine
end program
