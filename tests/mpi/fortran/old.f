C     Fixed form, implicit types, and buffers of three types and shapes.
      SUBROUTINE OLD(ICOMM)
      INCLUDE 'mpif.h'
      DOUBLE PRECISION X(2,2)
      INTEGER IREQS(2)
      CALL MPI_COMM_RANK(ICOMM, ME, IERR)
      CALL MPI_COMM_SIZE(ICOMM, N, IERR)
      X(2,2) = ME
      CALL MPI_ISEND(X(2,2), 1, MPI_DOUBLE_PRECISION, ME, 1, ICOMM,
     &               IREQS(1), IERR)
      CALL MPI_ISEND('hello', 5, MPI_CHARACTER, MOD(ME+1, N), 9, ICOMM,
     &               IREQS(2), IERR)
      CALL MPI_RECV(X, 1, MPI_DOUBLE_PRECISION, ME, 1, ICOMM,
     &              MPI_STATUS_IGNORE, IERR)
      CALL MPI_WAITALL(2, IREQS, MPI_STATUSES_IGNORE, IERR)
      CALL MPI_F_SYNC_REG(X)
      IF (NINT(X(1,1)) .NE. ME .OR. MPI_WTIME() .LE. 0) STOP 1
      IF (MPI_STATUS_IGNORE(MPI_TAG) .NE. 0) STOP 2
      CALL MPI_BARRIER(ICOMM, IERR)
      CALL PMPI_BARRIER(ICOMM, IERR)
      END
