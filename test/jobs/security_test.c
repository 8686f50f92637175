/* Keys and encryption, between whole programs. */
#include "run.h"

#include <stdio.h>
#include <string.h>

#define NETWORK "python3 $SOURCE/test/jobs/network.py "
#define SCENARIOS "$BUILD/test/scenarios "
#define ON(host) "nsenter --net=$TEST_HOSTS/" #host " "
#define WITH_KEYS                                                                                  \
    "cd $TEST_DIRECTORY; parcel-store key >job; printf '\\357\\273\\277 %s\\r\\n' "                \
    "$(parcel-store key | tee guests.bare) >guests; "                                              \
    "export PARCEL_KEY_FILE=job PARCEL_ACCESS_KEY_FILE=guests; "

static bool says(const struct outcome *outcome, const char *words)
{
    return strstr(outcome->output, words) != NULL;
}

/* ---- An eavesdropper ---- */

#define PAYLOADS                                                                                   \
    "PLANTED-body PLANTED-eager PLANTED-rendezvous PLANTED-reply PLANTED-broadcast PLANTED-get "   \
    "PLANTED-put PLANTED-store PLANTED-flow"

static const char captured_job[] =
    WITH_KEYS "export PARCEL_SIZE=2 PARCEL_STORE=10.88.0.1:7000; " NETWORK
              "capture \"$(cat job guests.bare) " PAYLOADS "\" sh -c '"
              "job() { PARCEL_RANK=$1 nsenter --net=$TEST_HOSTS/$1 " SCENARIOS
              "every_feature_carries_a_planted_payload; }; job 0 & job 1 && wait $!'";

Test(capture, holds_no_key_and_no_payload)
{
    expect(run_on_hosts("PARCEL_ENCRYPT=on", 2, captured_job), 0, "seen: []");
}

Test(capture, holds_every_payload_but_no_key_without_encryption)
{
    expect(run_on_hosts("PARCEL_ENCRYPT=off", 2, captured_job), 0, "seen: [" PAYLOADS "]");
}

/* Its flow is between guests. */
Test(capture, holds_what_ranks_send_but_not_what_guests_do_by_default)
{
    expect(run_on_hosts("", 2, captured_job), 0,
           "PLANTED-body PLANTED-eager PLANTED-rendezvous PLANTED-reply PLANTED-broadcast "
           "PLANTED-get PLANTED-put PLANTED-store]");
}

/* ---- Guests beyond loopback ---- */

#define CAPTURED NETWORK "capture 'PLANTED-rendezvous PLANTED-reply' "
#define IN_THE_CLEAR "seen: [PLANTED-rendezvous PLANTED-reply]"
#define OFF "PARCEL_ENCRYPT=off "
#define ENCRYPT "PARCEL_ENCRYPT=on "
/* A fabric that is hardware to the library, on the second network. */
#define HARDWARE(host)                                                                             \
    "FI_PROVIDER_PATH=$BUILD/test STRICT_PERSONA=cxi STRICT_ADDRESS=10.89.0." #host " "

/* `before` precedes the command that runs both ends. */
static const struct outcome *serve_guest(const char *before, const char *servers,
                                         const char *guests)
{
    char command[1024];
    snprintf(command, sizeof command,
             "export PARCEL_ACCESS_KEY=key PARCEL_LOG=warn; ulimit -Sc 2; %s sh -c '"
             "%s " ON(0) SCENARIOS "serve_planted_calls & %s " ON(1) SCENARIOS
             "make_planted_calls && wait $!'",
             before, servers, guests);
    return run_on_hosts("TEST_RAILS=1", 2, command);
}

Test(guests, are_encrypted_unless_both_ends_say_off)
{
    static const char *const settings[] = {"", OFF, ENCRYPT};
    for (size_t server = 0; server < count_of(settings); server++)
        for (size_t guest = 0; guest < count_of(settings); guest++)
            expect(serve_guest(CAPTURED, settings[server], settings[guest]), 0,
                   server == 1 && guest == 1 ? IN_THE_CLEAR : "seen: []");
}

Test(guests, keep_their_core_dumps_and_need_no_more_ports_by_default)
{
    const struct outcome *outcome =
        serve_guest("", "PARCEL_PORT_RANGE=7001-7001", "PARCEL_PORT_RANGE=7001-7001");
    expect(outcome, 0, "link encrypted tcp");
    expect(outcome, 0, "server's core limit: 1024");
    expect(outcome, 0, "guest's core limit: 1024; served");
}

Test(guests, use_tcp_beside_a_fabric_that_they_lack)
{
    expect(serve_guest(CAPTURED, HARDWARE(1) "PARCEL_PROVIDER=cxi", ""), 0, "seen: []");
    expect(serve_guest(CAPTURED, HARDWARE(1) ENCRYPT, ENCRYPT), 0, "seen: []");
    expect(serve_guest(CAPTURED, HARDWARE(1) OFF, OFF), 0, IN_THE_CLEAR);
    expect(serve_guest(CAPTURED, OFF, HARDWARE(2) OFF), 0, IN_THE_CLEAR);
    expect(serve_guest(CAPTURED, OFF "PARCEL_PROVIDER=shm", OFF "PARCEL_PROVIDER=shm"), 0,
           IN_THE_CLEAR);
}

Test(guests, keep_a_fabric_that_reaches_them_though_neither_end_makes_progress)
{
    expect(serve_guest("", HARDWARE(1) OFF, HARDWARE(2) OFF "TEST_ASIDE=1"), 0, "link cxi");
    expect(serve_guest("", HARDWARE(1) ENCRYPT, HARDWARE(2) ENCRYPT), 0, "link cxi");
}

Test(guests, use_tcp_beside_a_fabric_that_leads_nowhere)
{
    static const char cut[] = "ip link set spur1 nomaster; ";
    const struct outcome *outcome = serve_guest(cut, HARDWARE(1) OFF, HARDWARE(2) OFF);
    expect(outcome, 0, "using tcp for 10.88.0.1:7000, since cxi");
    expect(outcome, 0, "link tcp");
    expect(serve_guest(cut, HARDWARE(1) ENCRYPT, HARDWARE(2) ENCRYPT), 0, "link encrypted tcp");
    expect(serve_guest(cut, OFF "PARCEL_INTERFACE=wire2", OFF), 0, "served");
}

Test(guests, with_no_openssl_are_told_what_to_set)
{
    static const char hide[] =
        "mount --bind /dev/null $(realpath $(pkg-config --variable=libdir libssl)/libssl.so);";
    expect(serve_guest(hide, "", ""), 0, "set encrypt=off at both ends");
    expect(serve_guest(hide, OFF, ""), 0, "set encrypt=off at both ends");
    expect(serve_guest(hide, OFF, OFF), 0, "served");
}

Test(guests, behind_a_tunnel_send_nothing_in_the_clear_unasked)
{
    static const char tunnel[] = ON(1) "sysctl -qw net.ipv4.conf.all.route_localnet=1; " ON(
        1) "nft 'table ip tunnel { chain out { type nat hook output priority 0; ip daddr 127.0.0.1 "
           "tcp dport 7000 dnat to 10.88.0.1; }; "
           "chain leave { type nat hook postrouting priority 0; oifname wire masquerade; }; }' || "
           "{ echo this needs nft with NAT; exit 77; }; "
           "export TEST_TUNNEL=1 PARCEL_INTERFACE=wire;";
    expect(serve_guest(tunnel, OFF, ""), 0, "by way of a tunnel on loopback");
    expect(serve_guest(tunnel, "", ""), 0, "behind a tunnel");
    expect(serve_guest(tunnel, OFF, OFF), 0, "served");
}

Test(guests, service_can_also_connect_on_loopback)
{
    expect(run_on_hosts("PARCEL_ACCESS_KEY=key", 1,
                        ON(0) SCENARIOS "service_beyond_loopback_calls_one_on_loopback"),
           0, "");
}

/* ---- A relay ---- */

enum { LIVENESS_PORT = 7000, FABRIC_PORT = 7001 };
static const char *const faults[] = {"alter", "replay", "reorder", "truncate"};

/* The second host's connections to one port of the first are sent to the relay. */
static const struct outcome *relayed(const char *variables, int port, const char *fault,
                                     const char *way, int nth, const char *command)
{
    char whole[1024];
    setenv("TEST_RELAYED", command, 1);
    snprintf(
        whole, sizeof whole,
        ON(1) "nft 'table ip relay { chain out { type nat hook output priority 0; tcp dport %d "
              "dnat to 10.88.0.254; }; }' || { echo this needs nft with NAT; exit 77; }; "
              "export PARCEL_KEY=key PARCEL_STORE=10.88.0.1:7000 PARCEL_STALL_TIMEOUT=1s "
              "PARCEL_PEER_TIMEOUT=2s; " NETWORK "relay %d %s %s %d sh -c \"$TEST_RELAYED\"",
        port, port, fault, way, nth);
    const struct outcome *outcome = run_on_hosts(variables, 2, whole);
    cr_assert(says(outcome, "relay: "), "the relay did nothing: %s", outcome->output);
    return outcome;
}

static const char calls[] =
    "unset PARCEL_KEY PARCEL_STORE; export PARCEL_ACCESS_KEY=key TEST_SERVER=10.88.0.1:7000; "
    "PARCEL_LISTEN=$TEST_SERVER PARCEL_PORT_RANGE=7001-7001 " ON(0) SCENARIOS
    "serve_checked_calls & " ON(1) SCENARIOS
    "make_checked_calls; status=$?; touch $TEST_DIRECTORY/over; wait $! && exit $status";

static void expect_recovery_or_a_name(const struct outcome *outcome)
{
    expect(outcome, 0, "");
    cr_assert(says(outcome, "all were answered") || says(outcome, " is lost: ") ||
                  says(outcome, "the port at 10.88.0.1:7000 "),
              "%s", outcome->output);
}

static void meddle_with_calls(const char *variables, int port, int nth)
{
    for (size_t i = 0; i < 2 * count_of(faults); i++)
        expect_recovery_or_a_name(
            relayed(variables, port, faults[i / 2], i % 2 ? "up" : "down", nth, calls));
}

Test(relay, gets_no_wrong_byte_into_a_packet)
{
    meddle_with_calls("PARCEL_ENCRYPT=on", FABRIC_PORT, 9);
}

Test(relay, gets_no_wrong_byte_into_a_rendezvous)
{
    meddle_with_calls("PARCEL_ENCRYPT=on TEST_CHUNK=1048576", FABRIC_PORT, 15);
}

Test(relay, gets_no_wrong_byte_into_a_guests_greeting)
{
    meddle_with_calls("PARCEL_ENCRYPT=on", LIVENESS_PORT, 3);
}

Test(relay, is_named_when_it_alters_and_survived_when_it_repeats)
{
    expect(relayed("PARCEL_ENCRYPT=on", FABRIC_PORT, "alter", "down", 9, calls), 0, " is lost: ");
    expect(relayed("PARCEL_ENCRYPT=on", FABRIC_PORT, "replay", "up", 9, calls), 0,
           "all were answered");
    expect(relayed("PARCEL_ENCRYPT=on", FABRIC_PORT, "reorder", "up", 9, calls), 0,
           "all were answered");
}

Test(relay, altered_piece_of_a_chunk_is_read_again)
{
    char patient[1024];
    snprintf(patient, sizeof patient, "export PARCEL_STALL_TIMEOUT=0; %s", calls);
    expect(relayed("PARCEL_ENCRYPT=on TEST_CHUNK=1048576", FABRIC_PORT, "alter", "up", 15, patient),
           0, "all were answered");
}

Test(relay, gets_one_in_without_encryption)
{
    expect(relayed("PARCEL_ENCRYPT=off", FABRIC_PORT, "alter", "down", 9, calls), 1, "WRONG BYTES");
}

Test(relay, gets_no_wrong_byte_out_of_the_store)
{
    static const char get[] = "value=$(seq 100 | xargs); " ON(
        0) "parcel-store serve >/dev/null & trap \"kill $!\" "
           "EXIT; " ON(0) "parcel-store set key \"$value\"; "
                          "got=$(" ON(1) "parcel-store --timeout 1s get "
                                         "key) || exit 0; "
                                         "[ \"$got\" = \"$value\" ] && "
                                         "echo parcel-store: it gave the value";
    for (size_t i = 0; i < 2 * count_of(faults); i++)
        expect(relayed("PARCEL_ENCRYPT=on", LIVENESS_PORT, faults[i / 2], i % 2 ? "up" : "down", 4,
                       get),
               0, "parcel-store: ");
}

/* ---- Refusals ---- */

static const struct outcome *connect_with(const char *servers, const char *clients)
{
    return run("cd $TEST_DIRECTORY; $SOURCE/test/certificates 2>/dev/null; "
               "as() { echo PARCEL_ENCRYPT=on PARCEL_CERTIFICATE_FILE=$1.pem "
               "PARCEL_PRIVATE_KEY_FILE=$1.key PARCEL_CA_FILE=ca.pem; }; "
               "echo 127.0.0.1 localhost node.cluster.test >hosts; "
               "unshare --map-root-user --net --mount sh -c \"ip link set lo up; mount --bind "
               "hosts /etc/hosts; "
               "env PARCEL_PROVIDER=tcp PARCEL_LISTEN=127.0.0.1:7000 %s " SCENARIOS
               "serve_checked_calls & "
               "env PARCEL_PROVIDER=tcp TEST_SERVER=127.0.0.1:7000 %s " SCENARIOS
               "make_checked_calls; "
               "touch over listening; wait\"",
               servers, clients);
}

Test(refusal, guest_names_what_differs)
{
    expect(connect_with("", "PARCEL_ENCRYPT=on"), 0,
           "does not encrypt, and this end has encrypt=on");
    expect(connect_with("PARCEL_ENCRYPT=on PARCEL_LOG=warn", ""), 0,
           "refused a port that does not encrypt");
    expect(connect_with("$(as server)", "PARCEL_ENCRYPT=on"), 0, "wants a certificate");
}

Test(certificates, need_the_authority_and_the_hosts_name)
{
    expect(connect_with("$(as server)", "$(as client)"), 0, "all were answered");
    expect(connect_with("$(as server)", "$(as client) TEST_SERVER=localhost:7000"), 0,
           "all were answered");
    expect(connect_with("$(as client)", "$(as client)"), 0, "not accepted: IP address mismatch");
    expect(connect_with("$(as client)", "$(as client) TEST_SERVER=localhost:7000"), 0,
           "ostname mismatch");
    expect(connect_with("$(as stranger)", "$(as client)"), 0,
           "has a certificate that is not accepted");
    expect(connect_with("$(as server)", "$(as stranger)"), 0, "refused this end's certificate");
}

Test(certificates, name_a_server_only_in_full_and_in_the_proper_place)
{
    expect(connect_with("$(as localhost)", "$(as client) TEST_SERVER=localhost:7000"), 0,
           "ostname mismatch");
    expect(connect_with("$(as partial)", "$(as client) TEST_SERVER=node.cluster.test:7000"), 0,
           "ostname mismatch");
    expect(connect_with("$(as wildcard)", "$(as client) TEST_SERVER=node.cluster.test:7000"), 0,
           "all were answered");
}

Test(certificates, may_come_from_an_intermediate_authority_alone)
{
    static const char leaf[] = "$(as leaf) PARCEL_CA_FILE=middle.pem";
    expect(connect_with(leaf, leaf), 0, "all were answered");
    expect(connect_with(leaf, "$(as client) PARCEL_CA_FILE=middle.pem"), 0,
           "refused this end's certificate");
}

Test(certificates, are_read_again_when_they_change)
{
    expect(run("cd $TEST_DIRECTORY; $SOURCE/test/certificates 2>/dev/null; " SCENARIOS
               "renew_a_certificate"),
           0, "");
}

Test(certificates, bad_options_are_named)
{
    expect(run("PARCEL_CA_FILE=x $BUILD/examples/hello"), 1, "certificates need encrypt=on,");
    expect(run("PARCEL_ENCRYPT=on PARCEL_CA_FILE=x PARCEL_CERTIFICATE_FILE=y "
               "PARCEL_PRIVATE_KEY_FILE=z "
               "$BUILD/examples/hello"),
           1, "/y\": No such file");
    expect(run("PARCEL_ACCESS_KEY=x PARCEL_ACCESS_KEY_FILE=y $BUILD/examples/hello"), 1,
           "only one of");
    expect(run("PARCEL_ACCESS_KEY_FILE=/dev/null $BUILD/examples/hello"), 1,
           "cannot read a key from");
}

Test(refusal, rank_and_store_that_do_not_encrypt)
{
    expect(run("parcel-run -n 2 sh -c 'PARCEL_ENCRYPT=$PARCEL_RANK exec $BUILD/examples/hello'"), 1,
           "encrypt=on");
    expect(run("cd $TEST_DIRECTORY; export PARCEL_KEY=key; mkfifo out; parcel-store serve "
               "127.0.0.1:0 >out & "
               "trap \"kill $!\" EXIT; read at <out; parcel-store --store $at set a b && "
               "! parcel-store --store TLS://$at get a"),
           0, "does not encrypt, and this end has encrypt=on");
}

Test(refusal, launcher_may_not_carry_the_key_between_hosts)
{
    static const char job[] = WITH_KEYS
        "[ $TEST_FILE ] || unset PARCEL_KEY_FILE; "
        "mpiexec.mpich -n 2 sh -c 'exec nsenter --net=$TEST_HOSTS/$PMI_RANK $BUILD/examples/hello'";
    expect(run_on_hosts("PARCEL_ENCRYPT=on", 2, job), 1, "encrypt=on needs a key_file");
    expect(run_on_hosts("PARCEL_ENCRYPT=on TEST_FILE=1", 2, job), 0, "");
}

Test(refusal, job_takes_no_weaker_key_or_store_than_it_asked_for)
{
    expect(
        run("PARCEL_ENCRYPT=on SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_STEP_NODELIST=localhost "
            "SLURM_JOB_ID=1 SLURM_STEP_ID=0 PMI_SHARED_SECRET=1234 $BUILD/examples/hello"),
        1, "encrypt=on needs a key_file");
    expect(run("PARCEL_RANK=0 PARCEL_SIZE=2 PARCEL_STORE=tls://127.0.0.1:7000 PARCEL_KEY=key "
               "$BUILD/examples/hello"),
           1, "asks for TLS");
    expect(run("%s", WITH_KEYS
               "export PARCEL_SIZE=2 PARCEL_STORE=./store; for rank in 0 1; do "
               "PARCEL_RANK=$rank PARCEL_KEY=stale$rank $BUILD/examples/hello & done; wait $!"),
           0, "");
}

Test(paths, still_hold_after_a_chdir)
{
    expect(run("%s", WITH_KEYS
               "export PARCEL_SIZE=2 PARCEL_STORE=./store; PARCEL_RANK=1 " SCENARIOS
               "change_directory_after_the_start & "
               "PARCEL_RANK=0 " SCENARIOS
               "change_directory_after_the_start && wait $! && ! [ -e store ] && cat trace.json"),
           0, "\"rank 1\"");
    static const char alone[] =
        "export PARCEL_SIZE=1 PARCEL_RANK=0 PARCEL_STORE=./store PARCEL_KEY=k; mkfifo out; "
        "parcel-store serve >out & trap \"kill $!\" EXIT; read at <out; " SCENARIOS
        "change_directory_after_the_start";
    expect(run("cd $TEST_DIRECTORY; %s", alone), 0, "");
    expect(run("cd $TEST_DIRECTORY; mkdir a,b; cd a,b; %s", alone), 1,
           "a directory that this process has left");
}

/* ---- Where keys must not be ---- */

static const char dumping_job[] = WITH_KEYS
    "grep -qx core /proc/sys/kernel/core_pattern && ulimit -c unlimited || "
    "{ echo core dumps do not go to the directory here; exit 77; }; "
    "export PARCEL_SIZE=2 PARCEL_STORE=./store PARCEL_TRACE=trace; "
    "for rank in 0 1; do PARCEL_RANK=$rank " SCENARIOS
    "dump_core_after_showing_all >>output 2>&1 & done; wait; cat job guests.bare >keys; "
    "grep -q 'encrypt = ' output && ! grep -l -F -f keys output trace* core* 2>&- | grep . && "
    "echo cores: $(grep -ls PLANTED-core core* | wc -l)";

Test(keys, from_files_are_in_no_report_log_trace_or_core)
{
    const struct outcome *outcome = run("%s", dumping_job);
    skip_if_asked(outcome);
    expect(outcome, 0, "cores: 1");
    expect(run("export PARCEL_ENCRYPT=on; %s", dumping_job), 0, "cores: 0");
}
