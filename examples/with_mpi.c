/* MPI and libparcel in one program: MPI starts the job, and lends libparcel its allgather.
 *
 *   mpiexec -n 4 with-mpich, or with-openmpi */
#include <mpi.h>
#include <parcel/parcel.h>

enum { ADD };

static int gather(const void *mine, void *all, size_t size, void *communicator)
{
    return MPI_Allgather(mine, (int)size, MPI_BYTE, all, (int)size, MPI_BYTE,
                         *(MPI_Comm *)communicator);
}

static void add(parcel *p, void *sum)
{
    *(int *)sum += *(const int *)parcel_body(p);
}

int main(int argc, char **argv)
{
    MPI_Comm world = MPI_COMM_WORLD;
    int rank, ranks, by_parcels = 0, by_mpi = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(world, &rank);
    MPI_Comm_size(world, &ranks);

    parcel_error error;
    parcel_port *port = parcel_create();
    parcel_on(port, ADD, add, &by_parcels);
    if (parcel_set_job(port, (parcel_peer)rank, (size_t)ranks, gather, &world, &error) < 0 ||
        parcel_start(port, 60000, &error) < 0) {
        fprintf(stderr, "%s\n", error.text);
        MPI_Abort(world, 1);
    }
    if (parcel_send(port, 0, ADD, &rank, sizeof rank) < 0)
        MPI_Abort(MPI_COMM_WORLD, 1);
    MPI_Reduce(&rank, &by_mpi, 1, MPI_INT, MPI_SUM, 0, world);
    int status = parcel_close(port, 60000, NULL);
    if (rank == 0)
        printf("the ranks add up to %d by parcels, and to %d by MPI\n", by_parcels, by_mpi);
    MPI_Finalize();
    return status < 0;
}
