#include <parcel/parcel.h>

enum { GREET };

static void greet(parcel *p, void *arg)
{
    (void)arg;
    printf("rank %d says %s\n", (int)parcel_source(p), (const char *)parcel_body(p));
}

int main(void)
{
    parcel_error error;
    parcel_port *port = parcel_create();
    parcel_on(port, GREET, greet, NULL);
    if (parcel_start(port, 10000, &error) < 0) {
        fprintf(stderr, "%s\n", error.text);
        parcel_close(port, 0, NULL);
        return 1;
    }
    int sent = parcel_send(port, (parcel_rank(port) + 1) % parcel_ranks(port), GREET, "hello", 6);
    int closed = parcel_close(port, 10000, NULL); /* once every greeting has been handled */
    return sent < 0 || closed < 0;
}
