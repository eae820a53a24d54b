// All-reduces on MPICH: `mpi_all_reduce BYTES BURST WARM_UP_S MEASURE_S`.
//
// Prints the seconds for each call, timed as in torch_ranks.py.

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#ifndef MPICH_VERSION
#error "mpicc belongs to another MPI than MPICH"
#endif

enum { kPeriod = 251, kBurstMax = 64, kBurstsMin = 3 };

static int rank, ranks;

static void require(bool holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "Error: %s\n", what);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

// Unlike MPI_Wtime, it has the same origin in every rank.
static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static double agreed_now(void) {
  double instant = now();
  MPI_Allreduce(MPI_IN_PLACE, &instant, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return instant;
}

static void time_burst(float* data, int count, int burst, bool prints) {
  for (int i = 0; i < count; ++i) data[i] = i % kPeriod + rank;
  MPI_Barrier(MPI_COMM_WORLD);
  double instants[kBurstMax + 1] = {now()};
  for (int call = 0; call < burst; ++call) {
    MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    instants[call + 1] = now();
  }
  MPI_Allreduce(MPI_IN_PLACE, instants, burst + 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);

  float growth = 1;
  for (int call = 1; call < burst; ++call) growth *= ranks;
  for (int i = 0; i < count; ++i) {
    require(data[i] == (i % kPeriod * ranks + ranks * (ranks - 1) / 2) * growth, "a wrong sum");
  }
  for (int call = 0; prints && call < burst; ++call) {
    printf("%.4g\n", instants[call + 1] - instants[call]);
  }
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
  static char output[1 << 20];  // so that mpiexec is seldom woken to forward it
  setvbuf(stdout, output, _IOFBF, sizeof output);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  require(argc == 5, "usage: mpi_all_reduce BYTES BURST WARM_UP_S MEASURE_S");
  require(ranks_on_this_host() == ranks, "the ranks do not share memory");
  const int count = atoi(argv[1]) / sizeof(float), burst = atoi(argv[2]);
  require(burst <= kBurstMax, "the burst is too long");
  float* data = malloc(count * sizeof(float));
  require(data != NULL, "out of memory");

  double deadline = agreed_now() + atof(argv[3]);
  while (agreed_now() < deadline) time_burst(data, count, burst, false);
  deadline = agreed_now() + atof(argv[4]);
  for (int taken = 0; taken < kBurstsMin || agreed_now() < deadline; ++taken) {
    time_burst(data, count, burst, rank == 0);
  }
  free(data);
  MPI_Finalize();
}
