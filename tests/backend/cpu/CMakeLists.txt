headrace_test(cpu_test SOURCES cpu_test.cc delta_rule_test.cc experts_test.cc
  LIBRARIES headrace_backend_rig headrace_cpu hwy::hwy)
headrace_test(shards_test SOURCES shards_test.cc LIBRARIES headrace_backend_rig)
