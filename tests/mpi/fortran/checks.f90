! What the test programs share.
module checks
  implicit none
  private
  public check, finish
contains
  subroutine check(holds, what)
    logical, intent(in) :: holds
    character(*), intent(in) :: what
    if (.not. holds) error stop 'wrong: '//what
  end subroutine

  subroutine finish()
    use mpi_f08
    integer :: rank
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    call MPI_Finalize()
    if (rank == 0) print '(a)', 'ok'
  end subroutine
end module
