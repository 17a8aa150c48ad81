!     The library knows these by their addresses, so their sizes must
!     not change with the compiler's options.
      integer(4) MPI_BOTTOM, MPI_IN_PLACE, MPI_BUFFER_AUTOMATIC
      integer(4) MPI_UNWEIGHTED(1), MPI_WEIGHTS_EMPTY(1)
      integer(4) MPI_ERRCODES_IGNORE(1)
      character MPI_ARGV_NULL(1), MPI_ARGVS_NULL(1,1)
      common /farside_sentinels/ MPI_BOTTOM, MPI_IN_PLACE
      common /farside_sentinels/ MPI_BUFFER_AUTOMATIC, MPI_UNWEIGHTED
      common /farside_sentinels/ MPI_WEIGHTS_EMPTY, MPI_ERRCODES_IGNORE
      common /farside_commands/ MPI_ARGV_NULL, MPI_ARGVS_NULL
