/* What makes a port slower than it should be, and the remedy for each. */
#include "base/files.h"
#include "base/text.h"
#include "port/port.h"

#include <glob.h>
#include <stdlib.h>
#include <sys/resource.h>

static void advise_on_fabric(const parcel_port *port, const struct counters *counters, FILE *out)
{
    const struct link *fabric = port->context.lanes->endpoints[TRANSPORT_FABRIC].link;
    glob_t devices = {0};
    if (port->fallback.code)
        fprintf(out,
                "  tcp stands in for a faster fabric, since %s. Mend that, or name the provider to "
                "make it an error.\n",
                port->fallback.text);
    else if (port->job.spans_hosts && !port->fabric.is_hardware && port_wants_local(&port->asked) &&
             glob("/sys/class/{infiniband,cxi}/*", GLOB_BRACE, NULL, &devices) == 0)
        fprintf(out,
                "  The job is on tcp, although this host has %s. `parcel-info providers` says why "
                "libfabric does not offer it; verbs needs an IP address on the device.\n",
                devices.gl_pathv[0]);
    globfree(&devices);
    if (port->dead_nics)
        fprintf(out, "  A NIC is left out, since %s. Check its link.\n", port->why_dead.text);
    if (fabric && fabric->traits.mrs_are_writable)
        fputs("  " PORT_MRS_ARE_WRITABLE ".\n", out);
    if (counters->of[PACKETS_UNAUTHENTICATED] > 0)
        fputs("  Packets have failed authentication, and were dropped. Something on the network "
              "alters, forges or repeats them.\n",
              out);
    if (counters->of[RAILS_LOST] > 0)
        fprintf(out,
                "  One of the NICs %s, or one of a peer's, has stopped working. Check their links, "
                "or leave it out of the interface option.\n",
                port->fabric.interface);
}

static void advise_on_limits(const parcel_port *port, FILE *out)
{
    struct rlimit limit;
    if (port->asked.pool_max == 0 && port->context.options.pool_max < USUAL_POOL_MAX &&
        getrlimit(RLIMIT_MEMLOCK, &limit) == 0)
        fprintf(out,
                "  The pool is limited to %s, since the limit on locked memory is %s. Set `ulimit "
                "-l unlimited` where the launcher starts the ranks.\n",
                text_of_size(port->context.options.pool_max).text,
                text_of_size(limit.rlim_cur).text);
    size_t sockets = port->context.ranks * port->asked.lanes * port->fabric.rails;
    if (!port->fabric.is_hardware && getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
        limit.rlim_max < sockets)
        fprintf(out,
                "  Talking to every rank could take %zu sockets, and the limit on open files is "
                "%zu. Raise `ulimit -Hn`, or lower lanes.\n",
                sockets, (size_t)limit.rlim_max);
}

static void advise_on_copies(FILE *out)
{
    char scope[8] = "0";
    file_read_text("/proc/sys/kernel/yama/ptrace_scope", scope, sizeof scope);
    fputs("  Chunks from this host's other ranks take two copies, since ", out);
    if (scope[0] == '0')
        fputs("the kernel refuses process_vm_readv. Allow it in the container's seccomp profile, "
              "and keep the ranks dumpable",
              out);
    else
        fprintf(out, "Yama refuses process_vm_readv (kernel.yama.ptrace_scope is %c). %s", scope[0],
                scope[0] == '1' ? "Set PARCEL_ALLOW_PTRACE=on for every rank, or use parcel-run"
                                : "Have that lowered");
    fputs("; or send memory from parcel_alloc.\n", out);
}

void port_report_advice(parcel_port *port, FILE *out)
{
    struct counters counters = port_read_counters(port);
    advise_on_fabric(port, &counters, out);
    advise_on_limits(port, out);
    if (counters.of[CMA_REFUSALS] > 0)
        advise_on_copies(out);
    if (port->waiting.is_oversubscribed)
        fprintf(out,
                "  The job puts %.1f threads on this rank's %u cpus, so waits yield. Start fewer "
                "ranks on each host, or have the launcher bind them to more cpus.\n",
                port->topology.load, topology_cpu_count(&port->topology));
}
