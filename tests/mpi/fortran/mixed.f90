! One program of mpi_f08, use mpi, mpif.h in both forms (old.f), and C (mixed.c).
module with_mpi
  use, intrinsic :: iso_c_binding
  use mpi
  use checks
  implicit none
  private
  public memory, attributes, receive
  integer(MPI_ADDRESS_KIND), parameter :: WIDE = 2_8**40 + 7
  integer(MPI_ADDRESS_KIND) :: deleted = 0
  interface
    subroutine set_in_c(comm, key, address) bind(C)
      import
      integer(c_int), value :: comm, key
      integer(c_intptr_t), value :: address
    end subroutine
    integer(c_intptr_t) function follow_in_c(comm, key, bytes) bind(C)
      import
      integer(c_int), value :: comm, key, bytes
    end function
    integer(c_int) function key_from_c() bind(C)
      import
    end function
    integer(c_int) function tag_in_c(status) bind(C)
      import
      integer(c_int) :: status(*)
    end function
  end interface
contains
  subroutine memory
    integer(MPI_ADDRESS_KIND) :: number, size
    type(c_ptr) :: pointer
    integer, pointer :: cells(:)
    integer :: win, unit, ierror
    call MPI_Win_allocate_shared(8_8, 4, MPI_INFO_NULL, MPI_COMM_SELF, pointer, win, ierror)
    call MPI_Win_shared_query(win, 0, size, unit, number, ierror)
    call check(number == transfer(pointer, number) .and. size == 8, 'both forms of an address')
    call MPI_Win_free(win, ierror)
    call MPI_Alloc_mem(baseptr=pointer, size=8_8, info=MPI_INFO_NULL, ierror=ierror)
    call c_f_pointer(pointer, cells, [2])
    call MPI_Sizeof(cells, unit, ierror)
    call MPI_Free_mem(cells, ierror)
    call check(ierror == MPI_SUCCESS .and. unit == 4, 'allocated memory')
  end subroutine

  subroutine add_state(comm, key, state, in, out, flag, ierror)
    integer :: comm, key, ierror
    integer(MPI_ADDRESS_KIND) :: state, in, out
    logical :: flag
    out = in + state
    flag = comm /= MPI_COMM_NULL .and. key /= MPI_KEYVAL_INVALID
    ierror = MPI_SUCCESS
  end subroutine

  subroutine note_deletion(comm, key, value, state, ierror)
    integer :: comm, key, ierror
    integer(MPI_ADDRESS_KIND) :: value, state
    if (comm /= MPI_COMM_NULL .and. key /= MPI_KEYVAL_INVALID) deleted = value - state
    ierror = MPI_SUCCESS
  end subroutine

  integer(MPI_ADDRESS_KIND) function value_of(comm, key)
    integer, intent(in) :: comm, key
    integer :: ierror
    logical :: found
    call MPI_Comm_get_attr(comm, key, value_of, found, ierror)
    if (.not. found) value_of = -1
  end function

  subroutine attributes
    integer :: comm, copy, own, kept, dropped, old, foreign, narrow, ierror
    logical :: found
    call MPI_Comm_dup(MPI_COMM_SELF, comm, ierror)
    call MPI_Comm_create_keyval(add_state, note_deletion, own, 100_8, ierror)
    call MPI_Comm_create_keyval(MPI_COMM_DUP_FN, MPI_COMM_NULL_DELETE_FN, kept, 0_8, ierror)
    call MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, MPI_COMM_NULL_DELETE_FN, dropped, 0_8, ierror)
    call MPI_Keyval_create(MPI_DUP_FN, MPI_NULL_DELETE_FN, old, 0, ierror)
    foreign = key_from_c()
    call MPI_Comm_set_attr(comm, own, WIDE, ierror)
    call MPI_Comm_set_attr(comm, foreign, WIDE, ierror)
    call MPI_Comm_set_attr(comm, dropped, 1_8, ierror)
    call MPI_Attr_put(comm, old, -5, ierror)
    call set_in_c(comm, kept, WIDE)
    call MPI_Comm_dup(comm, copy, ierror)
    call MPI_Comm_free(comm, ierror)
    call check(deleted == WIDE - 100, 'a delete callback')
    call check(all([value_of(copy, own), value_of(copy, dropped)] == [WIDE + 100, -1_8]), 'copy callbacks')
    call check(value_of(copy, kept) == WIDE, 'Fortran reads an address as an integer')
    call check(follow_in_c(copy, foreign, 8) == WIDE, 'C reads the address of an integer')
    call check(all([follow_in_c(copy, old, 4), value_of(copy, old)] == -5), 'a short integer is widened')
    call MPI_Attr_get(copy, kept, narrow, found, ierror)
    call check(found .and. narrow == 7, 'a long integer is cut short')
    call check(value_of(MPI_COMM_WORLD, MPI_TAG_UB) == huge(0), 'a predefined attribute')
    call MPI_Comm_free(copy, ierror)
  end subroutine

  subroutine receive(request)
    integer, intent(inout) :: request
    integer :: status(MPI_STATUS_SIZE), ierror
    call MPI_Wait(request, status, ierror)
    call check(all([status(MPI_TAG), tag_in_c(status)] == 9), 'a status in C')
    call check(all([tag_in_c(MPI_STATUS_IGNORE), tag_in_c(MPI_STATUSES_IGNORE)] == [-1, -2]), 'ignored statuses in C')
  end subroutine
end module

subroutine free_form(sum)
  implicit none
  include 'mpif.h'
  integer :: sum, ierror
  call MPI_Allreduce(MPI_IN_PLACE, sum, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, ierror)
end subroutine

program mixed
  use mpi_f08
  use mpi, only: CLASSIC_WORLD => MPI_COMM_WORLD, CLASSIC_IGNORE => MPI_STATUS_IGNORE
  use with_mpi
  use checks
  implicit none
  interface
    integer(c_int) function barriers_seen() bind(C)
      use, intrinsic :: iso_c_binding
    end function
  end interface
  type(MPI_Request) :: request
  character(5), asynchronous :: word
  integer :: ranks, sum

  call MPI_Init()
  call check(all([MPI_COMM_WORLD%MPI_VAL == CLASSIC_WORLD, loc(MPI_STATUS_IGNORE) == loc(CLASSIC_IGNORE)]), 'constants')
  call memory
  call attributes
  call MPI_Irecv(word, 5, MPI_CHARACTER, MPI_ANY_SOURCE, 9, MPI_COMM_WORLD, request)
  call old(CLASSIC_WORLD)
  call receive(request%MPI_VAL)
  call check(word == 'hello' .and. request == MPI_REQUEST_NULL, 'a request of another method')
  sum = 1
  call free_form(sum)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)
  call check(sum == ranks, 'MPI_IN_PLACE in mpif.h')
  call MPI_Barrier(MPI_COMM_WORLD)
  call PMPI_Barrier(MPI_COMM_WORLD)
  call check(barriers_seen() == 2, 'a profiler in C sees the MPI_ calls alone')
  call finish
end program
