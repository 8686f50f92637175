// Uses every header from C++: each rank sends its neighbour a parcel, and prints the result.
#include <parcel/collective.h>
#include <parcel/flow.h>
#include <parcel/parcel.h>
#include <parcel/rma.h>
#include <parcel/store.h>

#include <string>

int main()
{
    std::string heard;
    parcel_port *port = parcel_create();
    auto listen = [](parcel *p, void *arg) {
        static_cast<std::string *>(arg)->assign(static_cast<const char *>(parcel_body(p)),
                                                parcel_body_size(p));
    };
    if (parcel_version() != PARCEL_VERSION || parcel_on(port, 0, listen, &heard) < 0 ||
        parcel_start(port, 10000, nullptr) < 0)
        return 1;
    parcel_message message{};
    message.to = (parcel_rank(port) + 1) % parcel_ranks(port);
    message.flags = PARCEL_NOW;
    message.body = "C++";
    message.body_size = 3;
    if (parcel_post(port, &message, 10000, nullptr) < 0 ||
        parcel_flow_close(nullptr, 0, nullptr) < 0 || parcel_close(port, 10000, nullptr) < 0)
        return 1;
    return puts(heard.c_str()) < 0;
}
