! Fortran's side of MPICH's ABI. It is built with MPICH's mpif.h, or with -DMODULE its module, and runs on both libraries.
module parts
#ifdef MODULE
  use mpi
  implicit none
#else
  implicit none
  include 'mpif.h'
#endif
  integer :: rank, ranks, next, previous, e, heard = 0, deleted = 0
  character(:), allocatable :: library
contains
  subroutine check(holds, what)
    logical, intent(in) :: holds
    character(*), intent(in) :: what
    if (.not. holds) error stop 'wrong: '//what
  end subroutine

  subroutine messages()
    integer :: requests(2), statuses(MPI_STATUS_SIZE, 3), count, which
    integer, volatile :: got
    statuses = -7
    call MPI_Irecv(got, 1, MPI_INTEGER, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, requests(2), e)
    call MPI_Isend(rank, 1, MPI_INTEGER, next, 5, MPI_COMM_WORLD, requests(1), e)
    call MPI_Waitall(2, requests, statuses, e)
    call MPI_Get_count(statuses(:, 2), MPI_INTEGER, count, e)
    call check(got == previous .and. count == 1 .and. all(requests == MPI_REQUEST_NULL), 'waitall')
    call check(statuses(MPI_SOURCE, 2) == previous .and. statuses(MPI_TAG, 2) == 5 .and. all(statuses(:, 3) == -7), 'statuses')
    call MPI_Irecv(got, 1, MPI_INTEGER, MPI_PROC_NULL, 0, MPI_COMM_WORLD, requests(2), e)
    call MPI_Waitany(2, requests, which, MPI_STATUS_IGNORE, e)
    call MPI_Ibarrier(MPI_COMM_WORLD, requests(1), e)
    call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, e)
    call check(which == 2 .and. all(MPI_STATUS_IGNORE == 0) .and. all(MPI_STATUSES_IGNORE == 0), 'ignored statuses')
    call MPI_Buffer_attach(MPI_BUFFER_AUTOMATIC, 0, e)
    call MPI_Bsend(rank, 1, MPI_INTEGER, next, 6, MPI_COMM_WORLD, e)
    call MPI_Recv(count, 1, MPI_INTEGER, previous, 6, MPI_COMM_WORLD, MPI_STATUS_IGNORE, e)
    call check(count == previous, 'an automatic buffer')
  end subroutine

  subroutine add(from, into, count, datatype)
    integer :: count, datatype, from(count), into(count)
    call check(datatype == MPI_INTEGER, 'the datatype of an operation')
    into = into + 2*from
  end subroutine

  subroutine collectives()
    integer :: total, op, ones(ranks), places(ranks), types(ranks), given(ranks), got(ranks), i, ring, edges(2)
    logical :: is_weighted
    total = rank + 1
    call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, e)
    call check(2*total == ranks*(ranks + 1), 'in place')
    call MPI_Op_create(add, .false., op, e)
    total = 1
    call MPI_Reduce_local(ranks, total, 1, MPI_INTEGER, op, e)
    call MPI_Op_free(op, e)
    call check(total == 1 + 2*ranks .and. op == MPI_OP_NULL, 'an operation')
    ones = 1; types = MPI_INTEGER; places = [(4*i, i=0, ranks - 1)]; given = rank
    call MPI_Alltoallw(given, ones, places, types, got, ones, places, types, MPI_COMM_WORLD, e)
    call check(all(4*got == places), 'alltoallw')
    call MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, 1, [previous], MPI_UNWEIGHTED, 1, [next], MPI_UNWEIGHTED, &
                                        MPI_INFO_NULL, .false., ring, e)
    call MPI_Dist_graph_neighbors_count(ring, edges(1), edges(2), is_weighted, e)
    call check(all(edges == 1) .and. .not. is_weighted, 'an unweighted graph')
    call MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, 0, edges, MPI_WEIGHTS_EMPTY, 0, edges, MPI_WEIGHTS_EMPTY, &
                                        MPI_INFO_NULL, .false., ring, e)
    call MPI_Dist_graph_neighbors_count(ring, edges(1), edges(2), is_weighted, e)
    call check(all(edges == 0) .and. is_weighted, 'an empty graph')
  end subroutine

  subroutine datatypes()
    integer :: values(4), got(2), datatype, extent, upper
    integer(MPI_ADDRESS_KIND) :: places(2)
    values = [10, 11, 12, 13]
    call MPI_Get_address(values(4), places(1), e)
    call MPI_Get_address(values(2), places(2), e)
    call MPI_Type_create_hindexed(2, [1, 1], places, MPI_INTEGER, datatype, e)
    call MPI_Type_commit(datatype, e)
    call MPI_Sendrecv(MPI_BOTTOM, 1, datatype, 0, 0, got, 2, MPI_INTEGER, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE, e)
    call check(all(got == [13, 11]), 'MPI_BOTTOM')
    call MPI_Type_hvector(2, 1, 12, MPI_INTEGER, datatype, e)
    call MPI_Type_extent(datatype, extent, e)
    call MPI_Type_hindexed(2, [1, 1], [8, 4], MPI_INTEGER, datatype, e)
    call MPI_Type_ub(datatype, upper, e)
    call check(extent == 16 .and. upper == 12, 'old constructors')
    call MPI_Type_struct(2, [1, 1], [0, 8], [MPI_INTEGER, MPI_UB], datatype, e)
    call MPI_Type_commit(datatype, e)
    call MPI_Sendrecv(values, 2, datatype, 0, 0, got, 2, MPI_INTEGER, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE, e)
    call check(all(got == [10, 12]), 'MPI_UB')
#ifdef MODULE
    call MPI_Sizeof(1d0, extent, e)
    call MPI_Sizeof(values, upper, e)
    call check(extent == 8 .and. upper == 4, 'MPI_SIZEOF')
#else
    call MPI_Address(values(1), got(1), e)
    call MPI_Address(values(3), got(2), e)
    call check(got(2) - got(1) == 8, 'MPI_ADDRESS')
#endif
  end subroutine

  subroutine forget(comm, key, value, state, ierror)
    integer :: comm, key, ierror
    integer(MPI_ADDRESS_KIND) :: value, state
    deleted = int(value + state)
    ierror = merge(MPI_SUCCESS, MPI_ERR_OTHER, comm /= MPI_COMM_NULL .and. key /= MPI_KEYVAL_INVALID)
  end subroutine

  subroutine listen(comm, code)
    integer :: comm, code, ignored
    if (comm /= MPI_COMM_WORLD) call MPI_Error_class(code, heard, ignored)
  end subroutine

  subroutine attributes()
    integer :: key, first, second, handler, length
    integer(MPI_ADDRESS_KIND) :: value
    character(MPI_MAX_OBJECT_NAME) :: name
    logical :: is_set
    call MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, value, is_set, e)
    call check(is_set .and. value >= 32767 .and. value <= huge(1), 'MPI_TAG_UB')
    call MPI_Comm_dup(MPI_COMM_WORLD, first, e)
    call MPI_Comm_create_keyval(MPI_COMM_DUP_FN, forget, key, 2_MPI_ADDRESS_KIND, e)
    call MPI_Comm_set_attr(first, key, 40_MPI_ADDRESS_KIND, e)
    call MPI_Comm_dup(first, second, e)
    call MPI_Comm_free(second, e)
    call check(deleted == 42 .and. second == MPI_COMM_NULL, 'an attribute')
    call MPI_Comm_set_name(first, 'first  ', e)
    call MPI_Comm_get_name(first, name, length, e)
    call check(name == 'first' .and. length == 5, 'a name')
    call MPI_Comm_create_errhandler(listen, handler, e)
    call MPI_Comm_set_errhandler(first, handler, e)
    call MPI_Bcast(key, 1, MPI_INTEGER, ranks, first, e)
    call check(heard == MPI_ERR_ROOT, 'an error handler')
  end subroutine

  subroutine windows()
    integer, volatile :: exposed(2)
    integer :: win
    integer(MPI_ADDRESS_KIND) :: bytes, flavor
    logical :: is_set
    call MPI_Win_create(exposed, 8_MPI_ADDRESS_KIND, 4, MPI_INFO_NULL, MPI_COMM_WORLD, win, e)
    call MPI_Win_get_attr(win, MPI_WIN_SIZE, bytes, is_set, e)
    call MPI_Win_get_attr(win, MPI_WIN_CREATE_FLAVOR, flavor, is_set, e)
    call MPI_Win_fence(MPI_MODE_NOPRECEDE, win, e)
    call MPI_Put(rank, 1, MPI_INTEGER, next, 1_MPI_ADDRESS_KIND, 1, MPI_INTEGER, win, e)
    call MPI_Win_fence(MPI_MODE_NOSTORE + MPI_MODE_NOSUCCEED, win, e)
    call MPI_Win_free(win, e)
    call check(exposed(2) == previous .and. bytes == 8 .and. flavor == MPI_WIN_FLAVOR_CREATE, 'a window')
  end subroutine

  subroutine files(path)
    character(*), intent(in) :: path
    integer :: file, other, got
    call MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL, e)
    call MPI_File_open(MPI_COMM_WORLD, path, MPI_MODE_CREATE + MPI_MODE_RDWR + MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, file, e)
    call MPI_File_write_at_all(file, int(4*rank, MPI_OFFSET_KIND), 100 + rank, 1, MPI_INTEGER, MPI_STATUS_IGNORE, e)
    call MPI_File_read_at(file, int(4*rank, MPI_OFFSET_KIND), got, 1, MPI_INTEGER, MPI_STATUS_IGNORE, e)
    call MPI_File_close(file, e)
    call check(got == 100 + rank .and. file == MPI_FILE_NULL, 'a file')
    if (library == 'MPICH') return ! It crashes in what follows.
    call MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_RETURN, e)
    other = 1
    call MPI_File_open(MPI_COMM_WORLD, trim(path)//'/missing', MPI_MODE_RDONLY, MPI_INFO_NULL, other, e)
    call check(e /= MPI_SUCCESS .and. other == MPI_FILE_NULL, 'a missing file')
  end subroutine
end module

program classic
  use parts
  character(MPI_MAX_LIBRARY_VERSION_STRING) :: text
  integer :: length
  call MPI_Init(e)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, e)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, e)
  next = mod(rank + 1, ranks); previous = mod(rank + ranks - 1, ranks)
  call MPI_Get_library_version(text, length, e)
  library = text(:index(text, ' ') - 1)
  if (rank == 0) print '(a)', library
  call messages()
  call collectives()
  call datatypes()
  call attributes()
  call windows()
  call get_command_argument(1, text)
  call files(text)
  call check(MPI_Wtime() > 0, 'the time')
  call MPI_Finalize(e)
  if (rank == 0) print '(a)', 'ok'
end program
