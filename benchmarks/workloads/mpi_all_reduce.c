// Bursts of all-reduces, as torch_ranks.py times them: `mpi_all_reduce BYTES BURST WARM_UP_S
// MEASURE_S`.
//
// Prints the seconds for one call of each burst.

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#ifndef MPICH_VERSION
#error "mpicc belongs to another MPI than MPICH"
#endif

enum { kPeriod = 251, kSamplesMin = 3 };

static int rank, ranks;

static void require(bool holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "Error: %s\n", what);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static double largest(double value) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return value;
}

static double time_burst(float* data, int count, int burst) {
  for (int i = 0; i < count; ++i) data[i] = i % kPeriod + rank;
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  for (int call = 0; call < burst; ++call) {
    MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
  const double time_s = largest(MPI_Wtime() - start);

  float growth = 1;
  for (int call = 1; call < burst; ++call) growth *= ranks;
  for (int i = 0; i < count; ++i) {
    require(data[i] == (i % kPeriod * ranks + ranks * (ranks - 1) / 2) * growth, "a wrong sum");
  }
  return time_s / burst;
}

static int ranks_on_this_host(void) {
  MPI_Comm host;
  int count;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  MPI_Comm_size(host, &count);
  MPI_Comm_free(&host);
  return count;
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  require(argc == 5, "usage: mpi_all_reduce BYTES BURST WARM_UP_S MEASURE_S");
  require(ranks_on_this_host() == ranks, "the ranks do not share memory");
  const int count = atoi(argv[1]) / sizeof(float), burst = atoi(argv[2]);
  float* data = malloc(count * sizeof(float));
  require(data != NULL, "out of memory");

  double start = MPI_Wtime();
  while (largest(MPI_Wtime() - start) < atof(argv[3])) time_burst(data, count, burst);
  start = MPI_Wtime();
  for (int taken = 0; taken < kSamplesMin || largest(MPI_Wtime() - start) < atof(argv[4]);
       ++taken) {
    const double time_s = time_burst(data, count, burst);
    if (rank == 0) printf("%.9g\n", time_s);
  }
  free(data);
  MPI_Finalize();
}
