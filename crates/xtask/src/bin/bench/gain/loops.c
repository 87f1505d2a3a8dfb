/* An OpenMP job for `cargo xtask bench gain`.
 *
 *   loops barriers   short phases with a barrier after each; prints the nanoseconds
 *   loops triad      a loop over more memory than caches hold; prints the nanoseconds
 *   loops pages      the same loop; prints the percentage of pages that are on their thread's node
 */
#define _GNU_SOURCE
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { PHASES = 200, PHASE_WORK = 200000, SWEEPS = 20, SAMPLE_EVERY = 1 << 14 };

static double barriers(long work) {
    const double start = omp_get_wtime();
#pragma omp parallel
    for (int phase = 0; phase < PHASES; phase++) {
        volatile double sum = 0;
#pragma omp for schedule(static)
        for (long i = 0; i < work; i++)
            sum += (double)i;
    }
    return omp_get_wtime() - start;
}

static int is_local(void *address) {
    unsigned own;
    int node = -1;
    if (getcpu(NULL, &own) || syscall(SYS_move_pages, 0, 1L, &address, NULL, &node, 0)) {
        perror("cannot locate a page");
        exit(1);
    }
    return node == (int)own;
}

/* Each thread first touches the part that it works on, as a well-written program does. */
static double triad(long length, int count_pages) {
    double *a = malloc(3 * length * sizeof *a);
    if (!a)
        exit(1);
    double *b = a + length, *c = b + length;
#pragma omp parallel for schedule(static)
    for (long i = 0; i < length; i++)
        a[i] = b[i] = c[i] = (double)i;

    long local = 0, sampled = 0;
    const double start = omp_get_wtime();
    for (int sweep = 0; sweep < SWEEPS; sweep++) {
#pragma omp parallel for schedule(static) reduction(+ : local, sampled)
        for (long block = 0; block < length; block += SAMPLE_EVERY) {
            for (long i = block; i < block + SAMPLE_EVERY; i++)
                a[i] = b[i] + sweep * c[i];
            if (count_pages) {
                local += is_local(&a[block]);
                sampled++;
            }
        }
    }
    const double seconds = omp_get_wtime() - start;
    free(a);
    return sampled ? 100.0 * (double)local / (double)sampled : seconds;
}

int main(int argc, char **argv) {
    const char *loop = argc == 2 ? argv[1] : "";
    /* The work grows with the machine, and is the same however the job is placed. */
    const long cpus = sysconf(_SC_NPROCESSORS_ONLN);
    if (!strcmp(loop, "barriers"))
        printf("%.0f\n", 1e9 * barriers(cpus * PHASE_WORK));
    else if (!strcmp(loop, "triad"))
        printf("%.0f\n", 1e9 * triad(cpus << 22, 0));
    else if (!strcmp(loop, "pages"))
        printf("%.1f\n", triad(1 << 21, 1));
    else
        return 2;
    return 0;
}
