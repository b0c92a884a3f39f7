// Times MPI's all-reduce at the given byte counts, as `isotrain bench allreduce` does.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 9 };
static const double BATCH_SECONDS = 0.02;

static double seconds_a_call(float *values, int count, int calls) {
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  for (int call = 0; call < calls; call++) {
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
  double slowest = (MPI_Wtime() - start) / calls;
  MPI_Allreduce(MPI_IN_PLACE, &slowest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return slowest;
}

static int compare(const void *left, const void *right) {
  const double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

int main(int argc, char **argv) {
  int rank;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (int index = 1; index < argc; index++) {
    const int bytes = atoi(argv[index]), count = bytes / (int)sizeof(float);
    float *values = aligned_alloc(64, bytes);
    memset(values, 0, bytes);
    seconds_a_call(values, count, 5);
    const int calls = (int)(BATCH_SECONDS / seconds_a_call(values, count, 5));
    double times[BATCHES];
    for (int batch = 0; batch < BATCHES; batch++) {
      times[batch] = seconds_a_call(values, count, calls < 3 ? 3 : calls);
    }
    qsort(times, BATCHES, sizeof *times, compare);
    if (rank == 0) printf("{\"bytes\": %d, \"microseconds\": %f}\n", bytes, times[BATCHES / 2] * 1e6);
    free(values);
  }
  return MPI_Finalize();
}
