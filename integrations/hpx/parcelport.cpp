/* A parcelport for HPX 1.11: what HPX expects of one, on top of transport.hpp. A program that is
 * linked to this library, or preloads it, has it as its only parcelport. */
#include "transport.hpp"

#include <hpx/config.hpp>

#include <asio/error.hpp>
#include <asio/io_context.hpp>
#include <asio/ip/host_name.hpp>
#include <asio/post.hpp>
#include <cstring>
#include <hpx/hpx_user_main_config.hpp>

#include <hpx/modules/async_local.hpp>
#include <hpx/modules/executors.hpp>
#include <hpx/modules/io_service.hpp>
#include <hpx/modules/runtime_local.hpp>
#include <hpx/modules/threadmanager.hpp>
#include <hpx/parcelset/decode_parcels.hpp>
#include <hpx/parcelset/detail/parcel_await.hpp>
#include <hpx/parcelset/encode_parcels.hpp>
#include <hpx/parcelset/parcel_buffer.hpp>
#include <hpx/parcelset_base/parcelport.hpp>
#include <hpx/plugin_factories/parcelport_factory_base.hpp>
#include <iostream>

namespace libparcel_hpx
{

namespace parcelset = hpx::parcelset;
namespace serialization = hpx::serialization;

constexpr size_t largest_batch = 8192;
/* libfabric takes most of it, and HPX makes sure of only 16 KiB. */
constexpr std::ptrdiff_t stack_for_a_send = 28 * 1024L;
constexpr std::chrono::milliseconds progress_interval{1};

struct locality {
    std::int64_t rank = -1;

    static const char *type()
    {
        static const char *const name = "libparcel"; /* HPX compares the pointers */
        return name;
    }
    explicit operator bool() const
    {
        return rank >= 0;
    }
    bool operator==(const locality &other) const
    {
        return rank == other.rank;
    }
    bool operator<(const locality &other) const
    {
        return rank < other.rank;
    }
    void save(serialization::output_archive &archive) const
    {
        archive << rank;
    }
    void load(serialization::input_archive &archive)
    {
        archive >> rank;
    }
    friend std::ostream &operator<<(std::ostream &out, const locality &of)
    {
        return out << of.rank;
    }
};

/* A body is HPX's archive, then its table of chunks, and then this. */
struct trailer {
    std::uint64_t data_size, table_size;
};
using table_entry = parcelset::parcel_buffer<>::transmission_chunk_type;

/* Lets HPX's decoder read a body where it lies. */
struct body_view {
    using allocator_type = std::allocator<char>;
    using value_type = char;
    const char *bytes = nullptr;
    size_t length = 0;

    explicit body_view(const allocator_type & /*unused*/)
    {
    }
    size_t size() const
    {
        return length;
    }
    const char &operator[](size_t index) const
    {
        return bytes[index];
    }
};

/* HPX's encoder resizes its container for every field, which this does without a call. */
struct body_writer : std::vector<char> {
    using vector::vector;
    size_t length = 0;

    size_t size() const
    {
        return length;
    }
    void resize(size_t wanted)
    {
        length = wanted;
        if (length > vector::size())
            vector::resize(std::max(length, std::min(length + 1024, capacity())));
    }
};

static std::int64_t now()
{
    return static_cast<std::int64_t>(hpx::chrono::high_resolution_clock::now());
}

/* hpx::report_error would stop the workers, and then wait for ever for their tasks. */
static void report(const std::string &why)
{
    if (hpx::tolerate_node_faults())
        return;
    const std::exception_ptr error = HPX_GET_EXCEPTION(hpx::error::network_error, "libparcel", why);
    if (const auto on_error = hpx::get_thread_on_error_func())
        on_error(hpx::get_worker_thread_num(), error);
    hpx::detail::report_exception_and_terminate(error);
}

struct sending final : outgoing {
    parcelset::parcelport *port;
    int archive_flags;
    std::vector<parcelset::parcel> parcels;
    std::vector<parcelset::write_handler_type> handlers;
    size_t size = 0;
#if defined(HPX_HAVE_PARCELPORT_COUNTERS)
    parcelset::data_point counted;
#endif

    sending(parcelset::parcelport *of, int flags) : port(of), archive_flags(flags)
    {
    }

    void encode() override
    {
        parcelset::parcel_buffer<body_writer> buffer;
        buffer.data_.reserve(size + sizeof(trailer));
        parcelset::encode_parcels(*port, parcels.data(), parcels.size(), buffer, archive_flags,
                                  UINT64_MAX);
        for (const serialization::serialization_chunk &chunk : buffer.chunks_)
            if (chunk.type_ == serialization::chunk_type::chunk_type_pointer)
                chunks.push_back(parcel_chunk_of(chunk.data_.cpos_, chunk.size_));
        const trailer end = {buffer.data_size_, buffer.transmission_chunks_.size()};
        const auto *table = reinterpret_cast<const char *>(buffer.transmission_chunks_.data());
        body = std::move(buffer.data_);
        body.resize(buffer.size_);
        body.insert(body.end(), table, table + end.table_size * sizeof(table_entry));
        body.insert(body.end(), reinterpret_cast<const char *>(&end),
                    reinterpret_cast<const char *>(&end + 1));
#if defined(HPX_HAVE_PARCELPORT_COUNTERS)
        counted = buffer.data_point_;
        counted.time_ = now();
#endif
    }

    void finish(const char *failure) override
    {
#if defined(HPX_HAVE_PARCELPORT_COUNTERS)
        counted.time_ = now() - counted.time_;
        port->add_sent_data(counted);
#endif
        if (failure)
            report(failure);
        /* That is the code which HPX tolerates, if it tolerates any. */
        const std::error_code code =
            failure ? asio::error::make_error_code(asio::error::connection_reset)
                    : std::error_code();
        for (size_t i = 0; i < parcels.size(); i++)
            handlers[i](code, parcels[i]);
    }
};

struct receiving final : transfer {
    parcelset::parcelport *port;
    parcelset::parcel_buffer<body_view> buffer;
    std::vector<parcelset::parcel> decoded;
    std::vector<std::vector<char>> copies; /* if HPX's zero-copy receive is turned off */

    void finish(const char *failure) override
    {
        const size_t worker = hpx::get_worker_thread_num();
        if (failure)
            return report(failure);
        if (!copies.empty())
            decoded = parcelset::decode_parcels(*port, std::move(buffer), worker);
        parcelset::handle_received_parcels(std::move(decoded), worker);
    }
};

class parcelport final : public parcelset::parcelport, receiver
{
  public:
    parcelport(std::unique_ptr<transport> joined, const hpx::util::runtime_configuration &settings,
               const hpx::threads::policies::callback_notifier &notifier)
        : parcelset::parcelport(
              settings, parcelset::locality(locality{static_cast<std::int64_t>(joined->rank())}),
              locality::type(),
              hpx::util::get_entry_as<size_t>(settings,
                                              "hpx.parcel.zero_copy_serialization_threshold",
                                              HPX_ZERO_COPY_SERIALIZATION_THRESHOLD)),
          network(std::move(joined)), io_pool(1, notifier, "parcel-pool-libparcel", "-libparcel")
    {
        using flags = serialization::archive_flags;
        if (!allow_array_optimizations())
            archive_flags |= static_cast<int>(flags::disable_array_optimization);
        if (!allow_zero_copy_optimizations())
            archive_flags |= static_cast<int>(flags::disable_data_chunking);
        if (!allow_zero_copy_receive_optimizations())
            archive_flags |= static_cast<int>(flags::disable_receive_data_chunking);
        network->start(settings.get_os_thread_count(), *this);
    }

    /* By now HPX's workers have ended, so the port has nobody else in it. */
    ~parcelport() override
    {
        try {
            if (is_terminating)
                network->close();
        } catch (const std::exception &failure) {
            std::cerr << failure.what() << '\n';
        }
    }

    bool can_bootstrap() const override
    {
        return true;
    }
    parcelset::locality create_locality() const override
    {
        return parcelset::locality(locality{});
    }
    parcelset::locality
    agas_locality(const hpx::util::runtime_configuration & /*unused*/) const override
    {
        return parcelset::locality(locality{0});
    }
    std::string get_locality_name() const override
    {
        return asio::ip::host_name();
    }
    void remove_from_connection_cache(const parcelset::locality & /*unused*/) override
    {
    }
    std::int64_t get_connection_cache_statistics(connection_cache_statistics_type /*unused*/,
                                                 bool /*reset*/) override
    {
        return 0;
    }
    hpx::util::io_service_pool *get_thread_pool(const char *name) override
    {
        return std::strcmp(name, io_pool.get_name()) == 0 ? &io_pool : nullptr;
    }

    /* The localities meet before there are workers to poll. Later a worker may compute for long
     * after a send, or be idle and sleep for up to a second. */
    bool run(bool /*blocking*/) override
    {
        io_pool.run(false);
        auto *scheduler = hpx::threads::get_thread_manager().default_pool().get_scheduler();
        asio::post(io_pool.get_io_service(), [this, scheduler] {
            for (size_t idle = 0; hpx::is_starting() && !has_stopped;
                 idle = network->poll() ? 0 : idle + 1)
                hpx::util::detail::yield_k(idle, "libparcel");
            for (; !hpx::is_stopped_or_shutting_down() && !has_stopped;
                 std::this_thread::sleep_for(progress_interval))
                if (network->progress_for_absent_workers())
                    scheduler->do_some_work(SIZE_MAX);
        });
        return true;
    }

    bool do_background_work(size_t /*worker*/,
                            parcelset::parcelport_background_mode /*mode*/) override
    {
        return network->poll();
    }

    /* HPX calls this with its termination token in hand. A probe spins for 10 ms ahead of other
     * tasks, which would starve if the next one began at once. */
    void flush_parcels() override
    {
        const hpx::execution::parallel_executor when_idle(hpx::threads::thread_priority::low);
        hpx::threads::get_thread_manager().resume(); /* only the last worker runs such tasks */
        hpx::async(when_idle, [] {}).get();
        hpx::util::yield_while([this] { return network->poll() || network->is_sending(); },
                               "libparcel");
        is_terminating = true;
    }

    /* It cannot poll, since the runtime has gone, or wait, since a send's handler may call it. */
    void stop(bool blocking) override
    {
        has_stopped = true;
        io_pool.stop();
        if (blocking) {
            io_pool.join();
            io_pool.clear();
        }
    }

    void put_parcel(const parcelset::locality &to, parcelset::parcel p,
                    write_handler_type handler) override
    {
        /* If a task overwrites the mark at the end of its stack's first page, HPX gives the other
         * pages back, and the next task faults them in. That takes longer than a send. */
        char skips_the_mark[4096];
        send_when_ready(static_cast<parcel_peer>(to.get<locality>().rank), std::move(p),
                        std::move(handler));
        asm volatile("" : : "r"(skips_the_mark));
    }

    void put_parcels(const parcelset::locality &to, std::vector<parcelset::parcel> parcels,
                     std::vector<write_handler_type> handlers) override
    {
        for (size_t i = 0; i < parcels.size(); i++)
            put_parcel(to, std::move(parcels[i]), std::move(handlers[i]));
    }

    void send_early_parcel(const parcelset::locality &to, parcelset::parcel p) override
    {
        put_parcel(to, std::move(p), &early_pending_parcel_handler);
    }

  private:
    /* Each parcel awaits its own futures, since one may be waiting for another's effect. */
    [[gnu::noinline]] void send_when_ready(parcel_peer to, parcelset::parcel &&p,
                                           write_handler_type &&handler)
    {
        parcelset::detail::parcel_await_apply(
            std::move(p), std::move(handler), static_cast<std::uint32_t>(archive_flags),
            [this, to](parcelset::parcel &&ready, write_handler_type &&then) {
                if (hpx::this_thread::get_available_stack_space() >= stack_for_a_send)
                    return send(to, std::move(ready), std::move(then));
                hpx::post(hpx::execution::parallel_executor(hpx::threads::thread_stacksize::medium),
                          &parcelport::send, this, to, std::move(ready), std::move(then));
            });
    }

    void send(parcel_peer to, parcelset::parcel &&p, write_handler_type &&handler)
    {
        /* A filter would apply to the whole archive. */
        const std::unique_ptr<serialization::binary_filter> filter(p.get_serialization_filter());
        std::unique_ptr<outgoing> message = filter ? nullptr : network->take_batch(to);
        if (!message)
            message = std::make_unique<sending>(this, archive_flags);
        auto &batch = static_cast<sending &>(*message);
        batch.to = to;
        batch.size += p.size();
        const bool may_grow = batch.size < largest_batch && !filter && !is_terminating;
        batch.parcels.push_back(std::move(p));
        batch.handlers.push_back(std::move(handler));
        network->send(std::move(message), may_grow);
    }

    static void describe(const parcel *p, parcelset::parcel_buffer<body_view> &buffer)
    {
        trailer end{};
        const char *body = static_cast<const char *>(parcel_body(p));
        const size_t count = parcel_chunk_count(p);
        std::memcpy(&end, body + parcel_body_size(p) - sizeof end, sizeof end);
        buffer.data_.bytes = body;
        buffer.size_ = buffer.data_.length =
            parcel_body_size(p) - sizeof end - end.table_size * sizeof(table_entry);
        buffer.data_size_ = end.data_size;
        buffer.num_chunks_ = {count, end.table_size - count};
        buffer.transmission_chunks_.resize(end.table_size);
        std::copy_n(body + buffer.size_, end.table_size * sizeof(table_entry),
                    reinterpret_cast<char *>(buffer.transmission_chunks_.data()));
#if defined(HPX_HAVE_PARCELPORT_COUNTERS)
        buffer.data_point_.bytes_ = buffer.size_;
#endif
    }

    std::unique_ptr<transfer> receive(const parcel *p) override
    {
        const size_t worker = hpx::get_worker_thread_num();
        if (parcel_chunk_count(p) == 0) {
            parcelset::parcel_buffer<body_view> buffer;
            describe(p, buffer);
            parcelset::handle_received_parcels(
                parcelset::decode_parcels(*this, std::move(buffer), worker), worker);
            return nullptr;
        }
        auto message = std::make_unique<receiving>();
        const bool is_in_place = allow_zero_copy_receive_optimizations();
        message->port = this;
        describe(p, message->buffer);
        for (size_t i = 0; i < parcel_chunk_count(p); i++) {
            const size_t size = parcel_chunks(p)[i].size;
            message->buffer.chunks_.push_back(serialization::create_pointer_chunk(
                is_in_place ? nullptr : message->copies.emplace_back(size).data(), size));
        }
        /* The decoder builds the arguments, and says where their bytes belong. */
        if (is_in_place)
            message->decoded = parcelset::decode_parcels_zero_copy(*this, message->buffer, worker);
        for (const serialization::serialization_chunk &chunk : message->buffer.chunks_)
            if (chunk.type_ == serialization::chunk_type::chunk_type_pointer)
                message->chunks.push_back(parcel_chunk_of(chunk.data_.pos_, chunk.size_));
        return message;
    }

    void lose(parcel_peer peer, const std::string &why) override
    {
        report("locality " + std::to_string(peer) + " is lost (" + why + ")");
    }

    std::unique_ptr<transport> network;
    hpx::util::io_service_pool io_pool;
    int archive_flags = static_cast<int>(serialization::archive_flags::endian_little);
    std::atomic<bool> is_terminating{false}, has_stopped{false};
};

/* HPX adds its own parcelports only if it finds none here. */
static class factory final : public hpx::plugins::parcelport_factory_base
{
  public:
    factory() noexcept
    {
        hpx::plugins::add_parcelport_factory(this);
    }

    void get_plugin_info(std::vector<std::string> &settings) override
    {
        joined = std::make_unique<transport>();
        if (hpx_startup::user_main_config_function != describe_job)
            programs_settings = std::exchange(hpx_startup::user_main_config_function, describe_job);
        settings.insert(settings.end(),
                        {"[hpx.parcel.libparcel]", "enable = 1", "priority = 1000"});
        for (const std::string name : {"array", "zero_copy", "zero_copy_receive"})
            settings.push_back(name + "_optimization = $[hpx.parcel." + name + "_optimization]");
    }

    void init(int * /*argc*/, char *** /*argv*/,
              hpx::util::command_line_handling & /*unused*/) override
    {
    }
    void init(hpx::resource::partitioner & /*unused*/) override
    {
    }

    parcelset::parcelport *
    create(const hpx::util::runtime_configuration &settings,
           const hpx::threads::policies::callback_notifier &notifier) override
    {
        return new parcelport(std::move(joined), settings, notifier);
    }

  private:
    /* HPX calls this just before it reads its command line. */
    static std::vector<std::string> describe_job(const std::vector<std::string> &given)
    {
        std::vector<std::string> settings = programs_settings ? programs_settings(given) : given;
        for (const std::string other : {"tcp", "mpi", "lci"})
            settings.push_back("hpx.parcel." + other + ".enable!=0");
        settings.emplace_back("hpx.parcel.bootstrap=libparcel");
        if (joined->ranks() > 1)
            settings.insert(settings.end(), {"--hpx:localities=" + std::to_string(joined->ranks()),
                                             "--hpx:node=" + std::to_string(joined->rank())});
        return settings;
    }

    static inline decltype(&describe_job) programs_settings;
    static inline std::unique_ptr<transport> joined;
} the_factory;

} // namespace libparcel_hpx
