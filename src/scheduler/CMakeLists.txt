headrace_library(scheduler
  SOURCES admission.cc checkpoint_plan.cc evictor.cc handover.cc page_arena.cc prefix_cache.cc prefix_node.cc
    scheduler.cc seat.cc sequence.cc step_budget.cc
  PUBLIC headrace_core)
