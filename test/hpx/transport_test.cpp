/* The parcelport's logic, under a runtime that suspends wherever HPX may. */
#include "transport.hpp"

#include "fibers.hpp"

#include <csignal>
#include <cstdio>
#include <cstring>
#include <map>

using namespace libparcel_hpx;

namespace
{

constexpr size_t workers = 3, senders = 4, parcels_each = 150;

void require(bool holds, const char *claim)
{
    if (!holds) {
        std::fprintf(stderr, "%s\n", claim);
        std::_Exit(1);
    }
}

/* Each piece is one byte repeated, which depends on its size. */
std::vector<char> piece_of(size_t size)
{
    return std::vector<char>(size, static_cast<char>(size % 251));
}

bool is_intact(const void *data, size_t size)
{
    return size == 0 || std::memcmp(data, piece_of(size).data(), size) == 0;
}

std::atomic<size_t> sent, failed, received, bytes_received;
std::atomic<parcel_peer> lost{PARCEL_NO_PEER};

struct test_parcel final : outgoing {
    size_t number;
    std::vector<std::vector<char>> pieces;

    test_parcel(parcel_peer peer, size_t which) : number(which)
    {
        to = peer;
    }

    void encode() override
    {
        fibers::yield();
        body = piece_of(size_t{8} << number % 14);
        for (size_t i = 0; i < number % 3; i++)
            chunks.push_back(parcel_chunk_of(pieces.emplace_back(piece_of(number * 997 + i)).data(),
                                             number * 997 + i));
    }

    void finish(const char *failure) override
    {
        for (std::vector<char> &piece : pieces) /* as if the memory were used again */
            std::fill(piece.begin(), piece.end(), -1);
        fibers::yield();
        ++(failure ? failed : sent);
    }
};

/* Its body has a byte for each parcel in it. */
struct test_batch final : outgoing {
    size_t parcels = 0;
    bool may_suspend = false;

    void encode() override
    {
        if (may_suspend)
            fibers::yield();
        body = piece_of(parcels);
    }

    void finish(const char *failure) override
    {
        require(!failure, failure);
        sent += parcels;
    }
};

void send_in_a_batch(transport &network, parcel_peer to, bool may_suspend)
{
    std::unique_ptr<outgoing> message = network.take_batch(to);
    require(!message || message->to == to, "the batch is another peer's");
    if (!message)
        message = std::make_unique<test_batch>();
    auto &batch = static_cast<test_batch &>(*message);
    batch.to = to;
    batch.may_suspend = may_suspend;
    const bool may_grow = ++batch.parcels < 7;
    network.send(std::move(message), may_grow);
}

struct test_arrival final : transfer {
    const parcel *kept = nullptr;
    std::vector<std::vector<char>> pieces;

    void finish(const char *failure) override
    {
        require(!failure, failure);
        fibers::yield();
        require(is_intact(parcel_body(kept), parcel_body_size(kept)), "a body did not last");
        for (const std::vector<char> &piece : pieces)
            require(is_intact(piece.data(), piece.size()), "a chunk is wrong");
        received++;
    }
};

struct test_runtime final : receiver {
    std::unique_ptr<transfer> receive(const parcel *p) override
    {
        fibers::yield();
        require(is_intact(parcel_body(p), parcel_body_size(p)), "a body is wrong");
        if (parcel_chunk_count(p) == 0) {
            received++;
            bytes_received += parcel_body_size(p);
            return nullptr;
        }
        auto arrival = std::make_unique<test_arrival>();
        arrival->kept = p;
        for (size_t i = 0; i < parcel_chunk_count(p); i++) {
            const size_t size = parcel_chunks(p)[i].size;
            arrival->chunks.push_back(
                parcel_chunk_of(arrival->pieces.emplace_back(size).data(), size));
        }
        return arrival;
    }

    void lose(parcel_peer peer, const std::string & /*why*/) override
    {
        fibers::yield();
        lost = peer;
    }
};

void poll_until(fibers &runtime, transport &network, const std::function<bool()> &is_done)
{
    for (size_t i = 0; i < workers; i++)
        runtime.spawn([&] {
            for (; !is_done(); fibers::yield())
                network.poll();
        });
    runtime.run(workers);
}

void exchange(fibers &runtime, transport &network)
{
    const size_t total = senders * parcels_each * network.ranks();
    for (size_t i = 0; i < senders; i++)
        runtime.spawn([&] {
            for (size_t number = 0; number < parcels_each * network.ranks(); number++)
                network.send(std::make_unique<test_parcel>(number % network.ranks(),
                                                           number / network.ranks()),
                             false);
        });
    poll_until(runtime, network, [&] { return received == total && sent + failed == total; });
    require(failed == 0 && !network.is_sending(), "a send failed, or is still counted");
    require(runtime.migrations > 0, "no task has moved between threads");
    network.close();
    std::puts("every byte came");
}

void exchange_batches(fibers &runtime, transport &network)
{
    constexpr size_t in_a_row = 10;
    const size_t each = parcels_each * in_a_row * network.ranks(), total = senders * each;
    for (size_t i = 0; i < senders; i++)
        runtime.spawn([&] {
            for (size_t number = 0; number < each; number++)
                send_in_a_batch(network, number / in_a_row % network.ranks(), true);
        });
    poll_until(runtime, network, [&] { return bytes_received == total && sent == total; });
    require(received < total, "no parcel has joined another");
    require(!network.is_sending(), "a batch is still counted");
    network.close();
    std::puts("every parcel came");
}

void leave_batches_behind(fibers & /*runtime*/, transport &network)
{
    const auto leave_a_batch = [&] {
        sent = 0;
        network.poll();
        for (size_t i = 0; i < 3; i++)
            send_in_a_batch(network, 1, false);
        require(sent == 1 && network.is_sending(), "the first should go at once, and no other");
    };
    if (network.rank() == 0) {
        leave_a_batch();
        auto second = std::make_unique<test_batch>(); /* as from another thread on this lane */
        second->to = 1;
        second->parcels = 1;
        network.send(std::move(second), true);
        require(sent == 3, "a batch was not sent when another took its place");
        network.poll();
        require(sent == 4, "its own worker's poll has left a batch");

        leave_a_batch();
        network.progress_for_absent_workers();
        require(sent == 1, "a worker that had just polled has lost its batch");
        network.progress_for_absent_workers();
        require(sent == 3, "a busy worker's batch was not pushed");

        leave_a_batch();
        std::thread([&] {
            for (size_t i = 0; i < workers; i++)
                network.poll();
        }).join();
        require(sent == 3 && !network.is_sending(), "an idle worker has left another's batch");
    }
    network.close();
    std::puts("every batch went");
}

/* Rank 1's workers poll only when they are told to, and every lane has a parcel for them. */
void wake_workers(fibers &runtime, transport &network)
{
    for (size_t i = 0; network.rank() == 0 && i < workers; i++)
        std::thread([&] { send_in_a_batch(network, 1, false); }).join();
    while (network.rank() == 1 && received < workers) {
        const size_t before = received;
        while (!network.progress_for_absent_workers())
            std::this_thread::yield();
        require(received == before, "the runtime was called from outside its workers");
        runtime.spawn([&] {
            for (size_t i = 0; i < workers; i++)
                network.poll();
        });
        runtime.run(1);
    }
    network.close();
    std::puts("the workers woke");
}

void lose_a_rank(fibers &runtime, transport &network)
{
    if (network.rank() == 1)
        std::raise(SIGKILL);
    poll_until(runtime, network, [] { return lost != PARCEL_NO_PEER; });
    runtime.spawn([&] { network.send(std::make_unique<test_parcel>(1, 0), false); });
    poll_until(runtime, network, [] { return sent + failed > 0; });
    std::printf("lost %d, and a send to it %s\n", static_cast<int>(lost),
                failed ? "failed" : "went");
}

} // namespace

int main(int argc, char **argv)
try {
    if (std::getenv("ASAN_OPTIONS") || std::getenv("TSAN_OPTIONS")) {
        std::puts("a sanitizer cannot follow these stacks");
        return 77;
    }
    const std::map<std::string, void (*)(fibers &, transport &)> scenarios = {
        {"exchange", exchange},
        {"exchange_batches", exchange_batches},
        {"leave_batches_behind", leave_batches_behind},
        {"wake_workers", wake_workers},
        {"lose_a_rank", lose_a_rank}};
    require(argc == 2, "name a scenario");
    fibers runtime;
    test_runtime handlers;
    transport network;
    network.start(workers, handlers);
    scenarios.at(argv[1])(runtime, network);
    return 0;
} catch (const std::exception &failure) {
    require(false, failure.what());
}
