! Each kind of argument that differs between C and Fortran, in mpi_f08.
module callbacks
  use, intrinsic :: iso_c_binding
  use mpi_f08
  use checks
  implicit none
  integer :: errors = 0, last_class, events = 0
  type(MPI_Comm) :: culprit
  type(MPI_Datatype) :: pair
contains
  ! Composes the maps x -> a x + b, which does not commute.
  subroutine compose(invec, inoutvec, len, datatype)
    type(c_ptr), value :: invec, inoutvec
    integer :: len
    type(MPI_Datatype) :: datatype
    integer, pointer :: left(:, :), right(:, :)
    call check(datatype == pair, 'the datatype of an operation')
    call c_f_pointer(invec, left, [2, len])
    call c_f_pointer(inoutvec, right, [2, len])
    right(2, :) = right(1, :)*left(2, :) + right(2, :)
    right(1, :) = right(1, :)*left(1, :)
  end subroutine

  subroutine compose_many(invec, inoutvec, len, datatype)
    type(c_ptr), value :: invec, inoutvec
    integer(MPI_COUNT_KIND) :: len
    type(MPI_Datatype) :: datatype
    call compose(invec, inoutvec, int(len), datatype)
  end subroutine

  subroutine note(comm, error_code)
    type(MPI_Comm) :: comm
    integer :: error_code
    errors = errors + 1
    culprit = comm
    call MPI_Error_class(error_code, last_class)
  end subroutine

  subroutine query(extra_state, status, ierror)
    integer(MPI_ADDRESS_KIND) :: extra_state
    type(MPI_Status) :: status
    integer :: ierror
    status%MPI_TAG = int(extra_state/2_8**32)
    call MPI_Status_set_cancelled(status, .true., ierror)
  end subroutine

  subroutine release(extra_state, ierror)
    integer(MPI_ADDRESS_KIND) :: extra_state
    integer :: ierror
    if (extra_state /= 0) events = events + 10
    ierror = MPI_SUCCESS
  end subroutine

  subroutine cancel(extra_state, complete, ierror)
    integer(MPI_ADDRESS_KIND) :: extra_state
    logical :: complete
    integer :: ierror
    if (extra_state /= 0 .and. .not. complete) events = events + 1
    ierror = MPI_SUCCESS
  end subroutine
end module

program arguments
  use callbacks
  implicit none
  type(MPI_Comm), parameter :: WORLD = MPI_COMM_WORLD
  integer :: rank, ranks, left, right, level

  call MPI_Init_thread(required=MPI_THREAD_FUNNELED, provided=level)
  call MPI_Comm_rank(WORLD, rank)
  call MPI_Comm_size(size=ranks, comm=WORLD)
  left = modulo(rank - 1, ranks)
  right = modulo(rank + 1, ranks)
  call strings
  call topologies
  call requests
  call persistent_buffers
  call datatypes
  call operations
  call handlers
  call generalized_requests
  call buffered_sends
  call windows
  call compiler
  call finish
contains
  subroutine strings
    type(MPI_Info) :: info
    character(MPI_MAX_OBJECT_NAME) :: name
    character(8) :: text
    integer :: length
    logical :: found
    call MPI_Comm_set_name(WORLD, ' a name  ')
    call MPI_Comm_get_name(WORLD, name, length)
    call check(name == ' a name' .and. length == 7, 'a name keeps its leading blanks')
    call MPI_Comm_set_name(WORLD, repeat('x', 200))
    call MPI_Comm_get_name(WORLD, name, length)
    call check(name == repeat('x', len(name)) .and. length == len(name), 'the longest name')
    call MPI_Info_create(info)
    call MPI_Info_set(info, '  key ', ' value  ')
    text = 'previous'
    call MPI_Info_get(info, 'other', 8, text, found)
    call check(.not. found .and. text == 'previous', 'a missing key')
    length = 0
    call MPI_Info_get_string(info, 'key', length, text, found)
    call check(found .and. length == 5 .and. text == 'previous', 'the length alone')
    length = 3
    call MPI_Info_get_string(info, 'key', length, text, found)
    call check(length == 5 .and. text == 'val', 'a value that is cut short')
    call MPI_Info_get_nthkey(info, 0, text(2:3))
    call check(text == 'vke', 'an answer stays within its variable')
    call MPI_Info_free(info)
    call check(info == MPI_INFO_NULL, 'a freed handle')
  end subroutine

  subroutine topologies
    type(MPI_Comm) :: grid, graph
    integer :: dims(2), coords(2), in, out, got(2)
    logical :: periods(2), weighted
    call MPI_Cart_create(WORLD, 2, [ranks, 1], [.false., .true.], .false., grid)
    call MPI_Cart_get(grid, 2, dims, periods, coords)
    call check(all(periods .eqv. [.false., .true.]) .and. all(coords == [rank, 0]), 'a grid')
    call MPI_Dist_graph_create_adjacent(WORLD, 2, [left, rank], MPI_UNWEIGHTED, 2, [right, rank], MPI_UNWEIGHTED, &
                                        MPI_INFO_NULL, .false., graph)
    call MPI_Dist_graph_neighbors_count(graph, in, out, weighted)
    call check(.not. weighted, 'MPI_UNWEIGHTED')
    call MPI_Neighbor_alltoallw([rank, -1], [1, 4], [0_8, 4_8], [MPI_INTEGER, MPI_BYTE], &
                                got, [1, 4], [0_8, 4_8], [MPI_INTEGER, MPI_BYTE], graph)
    call check(all(got == [left, -1]), 'a datatype for each neighbour')
    call MPI_Comm_free(graph)
    call MPI_Dist_graph_create(WORLD, 0, nothing(), nothing(), nothing(), MPI_WEIGHTS_EMPTY, MPI_INFO_NULL, .false., graph)
    call MPI_Dist_graph_neighbors_count(graph, in, out, weighted)
    call check(weighted, 'MPI_WEIGHTS_EMPTY')
    call MPI_Comm_free(graph)
    call MPI_Comm_free(grid)
  end subroutine

  function nothing()
    integer :: nothing(0)
    nothing = 0
  end function

  subroutine requests
    integer, parameter :: MANY = 100
    type(MPI_Request) :: pending(MANY)
    type(MPI_Status) :: status, statuses(MANY)
    type(MPI_Message) :: message
    type(MPI_Comm), asynchronous :: copy
    integer, asynchronous :: got(MANY)
    integer :: i, place, places(MANY), classic(MPI_STATUS_SIZE)
    logical :: done
    do i = 1, MANY
      call MPI_Irecv(got(i), 1, MPI_INTEGER, 0, i, MPI_COMM_SELF, pending(i))
    end do
    call MPI_Testany(MANY, pending, place, done, MPI_STATUS_IGNORE)
    call check(.not. done .and. place == MPI_UNDEFINED, 'no index')
    call MPI_Send(-1, 1, MPI_INTEGER, 0, 1, MPI_COMM_SELF)
    call MPI_Waitany(count=MANY, array_of_requests=pending, index=place, status=status)
    call check(place == 1 .and. pending(1) == MPI_REQUEST_NULL .and. status%MPI_TAG == 1, 'the first index')
    call MPI_Send(-MANY, 1, MPI_INTEGER, 0, MANY, MPI_COMM_SELF)
    call MPI_Waitsome(MANY, pending, i, places, statuses)
    call check(i == 1 .and. places(1) == MANY .and. statuses(1)%MPI_TAG == MANY, 'the last index')
    do i = 2, MANY - 1
      call MPI_Send(-i, 1, MPI_INTEGER, 0, i, MPI_COMM_SELF)
    end do
    call MPI_Waitall(MANY, pending, MPI_STATUSES_IGNORE)
    call check(all(got == [(-i, i=1, MANY)]) .and. all(pending == MPI_REQUEST_NULL), 'many requests')
    call MPI_Testsome(MANY, pending, i, places, statuses)
    call check(i == MPI_UNDEFINED .and. MPI_STATUSES_IGNORE(1)%MPI_TAG == 0, 'ignored statuses')

    call MPI_Send([1, 2, 3], 3, MPI_INTEGER, 0, 7, MPI_COMM_SELF)
    call MPI_Mprobe(0, MPI_ANY_TAG, MPI_COMM_SELF, message, MPI_STATUS_IGNORE)
    call MPI_Mrecv(got, int(MANY, MPI_COUNT_KIND), MPI_INTEGER, message, status)
    call MPI_Status_f082f(status, classic)
    call MPI_Status_f2f08(classic, statuses(2))
    call MPI_Get_count(statuses(2), MPI_INTEGER, i)
    call check(message == MPI_MESSAGE_NULL .and. classic(MPI_TAG) == 7 .and. i == 3, 'a converted status')

    call MPI_Comm_idup(WORLD, copy, pending(1))
    call MPI_Wait(pending(1), MPI_STATUS_IGNORE)
    call MPI_Barrier(copy)
    call MPI_Comm_free(copy)
  end subroutine

  ! The optimiser must see that calls which do not name these variables use them.
  subroutine persistent_buffers
    integer, asynchronous :: sent, got
    type(MPI_Request) :: both(2)
    integer :: step
    call MPI_Recv_init(got, 1, MPI_INTEGER, left, 0, WORLD, both(1))
    call MPI_Send_init(sent, 1, MPI_INTEGER, right, 0, WORLD, both(2))
    do step = 1, 3
      sent = step
      got = 0
      call MPI_Startall(2, both)
      call MPI_Waitall(2, both, MPI_STATUSES_IGNORE)
      call check(got == step, 'a persistent buffer')
    end do
    call MPI_Request_free(both(1))
    call MPI_Request_free(both(2))
  end subroutine

  subroutine datatypes
    type(MPI_Datatype) :: scattered, huge_type, types(3)
    integer(MPI_ADDRESS_KIND) :: addresses(2)
    integer(MPI_COUNT_KIND) :: bytes
    integer, volatile :: number
    real(8), volatile :: fraction
    integer :: integers(3), size, i, each(ranks)
    call MPI_Get_address(number, addresses(1))
    call MPI_Get_address(fraction, addresses(2))
    call MPI_Type_create_struct(2, [1, 1], addresses, array_of_types=[MPI_INTEGER, MPI_REAL8], newtype=scattered)
    call MPI_Type_commit(scattered)
    number = rank + 5
    fraction = rank + 6
    call MPI_Bcast(MPI_BOTTOM, 1, scattered, 0, WORLD)
    call check(number == 5 .and. nint(fraction) == 6, 'MPI_BOTTOM')
    types = MPI_BYTE
    call MPI_Type_get_contents(scattered, 3, 2, 3, integers, addresses, types)
    call check(all(types == [MPI_INTEGER, MPI_REAL8, MPI_BYTE]), 'the contents of a struct')
    call check(MPI_Aint_diff(MPI_Aint_add(addresses(1), 8_8), addresses(1)) == 8, 'addresses')
    call MPI_Type_contiguous(2_MPI_COUNT_KIND**33, MPI_INTEGER, huge_type)
    call MPI_Type_size(huge_type, bytes)
    call MPI_Type_size(huge_type, size)
    call check(bytes == 2_8**35 .and. size == MPI_UNDEFINED, 'a large count')
    call MPI_Sizeof(reshape([(1d0, 0d0)], [1, 1]), size)
    call check(size == 16, 'MPI_Sizeof')
    each = rank
    call MPI_Alltoallw(MPI_IN_PLACE, nothing(), nothing(), types(1:0), &
                       each, [(1, i=1, ranks)], [(4*i, i=0, ranks - 1)], [(MPI_INTEGER, i=1, ranks)], WORLD)
    call check(all(each == [(i, i=0, ranks - 1)]), 'MPI_IN_PLACE')
    call MPI_Type_free(scattered)
    call MPI_Type_free(huge_type)
  end subroutine

  subroutine operations
    type(MPI_Op) :: ops(2)
    integer :: map(2), i, expected
    logical :: commutes
    call MPI_Type_contiguous(2, MPI_INTEGER, pair)
    call MPI_Type_commit(pair)
    call MPI_Op_create(compose, .false., ops(1))
    call MPI_Op_create_c(compose_many, .false., ops(2))
    expected = sum([(i*10**(ranks - i), i=1, ranks)])
    do i = 1, 2
      call MPI_Op_commutative(ops(i), commutes)
      call MPI_Allreduce([10, rank + 1], map, 1, pair, ops(i), WORLD)
      call check(.not. commutes .and. map(2) == expected, 'an operation')
      call MPI_Op_free(ops(i))
    end do
    call MPI_Allreduce(rank == 0, commutes, 1, MPI_LOGICAL, MPI_LOR, WORLD)
    call check(commutes, 'a reduction of logicals')
  end subroutine

  subroutine handlers
    type(MPI_Errhandler) :: handler
    type(MPI_Comm) :: comm, stale, spawned
    character(MPI_MAX_ERROR_STRING) :: text
    integer :: code, length
    call MPI_Comm_create_errhandler(note, handler)
    call MPI_Comm_dup(WORLD, comm)
    call MPI_Comm_set_errhandler(comm, handler)
    call MPI_Comm_set_errhandler(MPI_COMM_SELF, handler)
    call MPI_Errhandler_free(handler)
    call MPI_Send(0, 1, MPI_INTEGER, ranks, 0, comm, code)
    call MPI_Error_string(code, text, length)
    call check(errors == 1 .and. culprit == comm .and. last_class == MPI_ERR_RANK, 'an error handler')
    call check(text(:9) == 'MPI_Send:' .and. length == len_trim(text), 'the text of an error')
    call MPI_Comm_spawn('true', MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, comm, spawned, MPI_ERRCODES_IGNORE)
    call check(last_class == MPI_ERR_UNSUPPORTED_OPERATION, 'an unsupported call')
    stale = comm
    call MPI_Comm_free(comm)
    call MPI_Comm_free(stale)
    call check(errors == 3 .and. last_class == MPI_ERR_COMM .and. stale /= MPI_COMM_NULL, 'a freed handle')
    call MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_ARE_FATAL)
  end subroutine

  subroutine generalized_requests
    type(MPI_Request) :: request
    type(MPI_Status) :: status
    logical :: cancelled
    call MPI_Grequest_start(query, release, cancel, 5*2_8**32, request)
    call MPI_Cancel(request)
    call MPI_Grequest_complete(request)
    call MPI_Wait(request, status)
    call MPI_Test_cancelled(status, cancelled)
    call check(events == 11 .and. status%MPI_TAG == 5 .and. cancelled, 'a generalized request')
  end subroutine

  subroutine buffered_sends
    integer, target :: room(200)
    integer :: got(1000), size
    type(c_ptr) :: detached
    call MPI_Buffer_attach(room, 800)
    call MPI_Buffer_detach(detached, size)
    call check(c_associated(detached, c_loc(room)) .and. size == 800, 'a detached buffer')
    call MPI_Buffer_attach(MPI_BUFFER_AUTOMATIC, 0)
    call MPI_Bsend(spread(rank, 1, 1000), 1000, MPI_INTEGER, right, 0, WORLD)
    call MPI_Recv(got, 1000, MPI_INTEGER, left, 0, WORLD, MPI_STATUS_IGNORE)
    call MPI_Buffer_detach(detached, size)
    call check(all(got == left) .and. c_associated(detached, c_loc(MPI_BUFFER_AUTOMATIC)), 'MPI_BUFFER_AUTOMATIC')
  end subroutine

  subroutine windows
    type(MPI_Win) :: win
    type(c_ptr) :: base
    integer, pointer, asynchronous :: cells(:)
    integer, asynchronous :: sent
    integer(MPI_ADDRESS_KIND) :: values(3)
    integer(MPI_COUNT_KIND) :: notices
    logical :: found(3)
    call MPI_Win_allocate(12_8, 4, MPI_INFO_NULL, WORLD, base, win)
    call c_f_pointer(base, cells, [3])
    call MPI_Win_get_attr(win, MPI_WIN_BASE, values(1), found(1))
    call MPI_Win_get_attr(win, MPI_WIN_SIZE, values(2), found(2))
    call MPI_Win_get_attr(win, MPI_WIN_DISP_UNIT, values(3), found(3))
    call check(all(found) .and. all(values == [transfer(base, 0_8), 12_8, 4_8]), 'the attributes of a window')
    call MPI_Win_lock_all(0, win)
    sent = rank
    call MPIX_Put_notify(sent, 1, MPI_INTEGER, right, 2_8, 1, MPI_INTEGER, 3, win)
    call MPIX_Win_notify_wait(win, 3, 1_8, notices)
    call MPI_F_sync_reg(cells)
    call check(notices == 1 .and. cells(3) == left, 'an extension')
    call MPI_Win_unlock_all(win)
    call MPI_Win_free(win)
  end subroutine

  subroutine compiler
    type(MPI_Info) :: info
    character(5) :: size
    logical :: truth, falsehood, is_set, found
    call MPI_Abi_get_fortran_booleans(4, truth, falsehood, is_set)
    call MPI_Abi_get_fortran_info(info)
    call MPI_Info_get(info, 'mpi_integer_size', 5, size, found)
    call check(is_set .and. truth .and. .not. falsehood .and. found .and. size == '4', 'the compiler is described')
    call check(all([abs(PMPI_Wtime() - MPI_Wtime()) < 60, MPI_Wtick() > 0]), 'the clock')
  end subroutine
end program
