install_man(
  'parcel-bench.1',
  'parcel-flow.1',
  'parcel-gateway.1',
  'parcel-info.1',
  'parcel-run.1',
  'parcel-store.1',
)
