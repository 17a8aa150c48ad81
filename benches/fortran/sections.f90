! Times a put or a get of an array section with its flush, from rank 0 to rank 1. It prints each cell's
! name and microseconds, or "wrong" if other numbers arrive.
program sections
  use, intrinsic :: iso_c_binding, only: c_f_pointer, c_ptr
  use mpi_f08
  implicit none
  integer, parameter :: N = 64
  real(8), allocatable, asynchronous :: grid(:, :, :)
  real(8), pointer :: window(:)
  integer :: rank, i
  type(MPI_Win) :: win
  type(c_ptr) :: base

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Win_allocate(8_MPI_ADDRESS_KIND*N**3, 8, MPI_INFO_NULL, MPI_COMM_WORLD, base, win)
  call c_f_pointer(base, window, [N**3])
  allocate (grid(0:N + 1, 0:N + 1, 0:N + 1))
  grid(:, :, :) = reshape([(i, i=1, size(grid))], shape(grid))
  if (rank == 0) then
    call MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, win)
    call cell('put/1-element', grid(1:1, 1:1, 1:1))
    call cell('put/8-strided', grid(1:16:2, 1:1, 1:1))
    call cell('put/face-of-elements', grid(1:1, 1:N, 1:N))
    call cell('put/face-of-rows', grid(1:N, 1:1, 1:N))
    call cell('put/every-other', grid(1:N:2, 1:N, 1:N))
    call cell('put/interior', grid(1:N, 1:N, 1:N))
    call cell('get/face-of-elements', grid(1:1, 1:N, 1:N))
    call MPI_Win_unlock(1, win)
  end if
  call MPI_Barrier(MPI_COMM_WORLD)
  call MPI_Win_free(win)
  call MPI_Finalize()
contains
  subroutine cell(name, section)
    character(*), intent(in) :: name
    real(8), asynchronous :: section(:, :, :)
    real(8), allocatable, asynchronous :: expected(:), arrived(:)
    real(8) :: started, seconds
    integer :: count, repeats, round
    logical :: puts
    puts = name(:3) == 'put'
    count = size(section)
    allocate (expected(count), arrived(count))
    expected(:) = pack(section, .true.)
    arrived(:) = merge(0d0, expected, puts)
    call MPI_Put(arrived, count, MPI_REAL8, 1, 0_MPI_ADDRESS_KIND, count, MPI_REAL8, win)
    call MPI_Win_flush(1, win)
    if (.not. puts) section = 0
    repeats = 1
    do
      started = MPI_Wtime()
      do round = 1, repeats
        if (puts) then
          call MPI_Put(section, count, MPI_REAL8, 1, 0_MPI_ADDRESS_KIND, count, MPI_REAL8, win)
        else
          call MPI_Get(section, count, MPI_REAL8, 1, 0_MPI_ADDRESS_KIND, count, MPI_REAL8, win)
        end if
        call MPI_Win_flush(1, win)
      end do
      seconds = MPI_Wtime() - started
      if (seconds > 0.1) exit
      repeats = 2*repeats
    end do
    call MPI_Get(arrived, count, MPI_REAL8, 1, 0_MPI_ADDRESS_KIND, count, MPI_REAL8, win)
    call MPI_Win_flush(1, win)
    if (any(abs(arrived - expected) > 0 .or. abs(pack(section, .true.) - expected) > 0)) then
      print '(a, 1x, a)', name, 'wrong'
    else
      print '(a, 1x, f0.4)', name, 1d6*seconds/repeats
    end if
  end subroutine
end program
