/* crowd FIFO N: become N processes that hold FIFO open and die of TERM, or after 55 s.
 * Writes the times at which it began and at which all were there. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    double began = now();
    int fifo = argc == 3 ? open(argv[1], O_WRONLY | O_NONBLOCK) : -1;
    if (fifo < 0) return 1;
    pid_t child = 1;
    for (int left = atoi(argv[2]) - 1; left > 0 && child > 0; left--) child = fork();
    if (child < 0) return 1;
    if (child > 0) dprintf(fifo, "%f %f\n", began, now());
    alarm(55);
    pause();
}
