flow_sources = files(
  'feeds.c',
  'flow.c',
  'intakes.c',
  'journal.c',
  'member.c',
  'plans.c',
  'queues.c',
  'report.c',
  'shipments.c',
  'steward.c',
  'table.c',
  'wiring.c',
)
