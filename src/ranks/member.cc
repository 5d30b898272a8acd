#include "ranks/member.h"

#include <algorithm>

#include "core/error.h"
#include "core/overloaded.h"
#include "ranks/commands.h"

namespace headrace::ranks {

std::shared_ptr<const Bytes> Member::obey(const Bytes& message) {
  std::shared_ptr<const Bytes> answer;
  const Overloaded perform{
      [&](const Bind& bind) { backend_->bind(bind.lane, bind.sampling, bind.prompt, bind.output); },
      [&](const Launch& launch) { backend_->launch(launch.step, launch.agreed); },
      [&](const Constrain& constrain) {
        backend_->constrain([&](std::span<uint32_t> masks) {
          invariant(masks.size() == constrain.masks.size(), "the masks fit the step");
          std::ranges::copy(constrain.masks, masks.begin());
        });
      },
      [&](const CopyPages& copy) { backend_->copy_pages(copy.copies); },
      [&](const ReadPage& read) {
        const auto bytes = std::make_shared<Bytes>(read.count);
        backend_->read_page(read.page, *bytes);
        answer = bytes;
      },
      [&](const WritePage& write) { backend_->write_page(write.page, write.bytes); },
      [&](Collect) {
        const StepResult result = backend_->collect();
        if (place_.member() == 0) answer = encode(result);
      },
      [&](Measure) {
        const HardwareLimits limits = backend_->measure_limits();
        if (place_.rank == kLeader) answer = encode(limits);
      },
      [&](Stop) { stopped_ = true; }};
  for (Reader reader(message); !reader.done();) std::visit(perform, reader.next<Command>());
  return answer;
}

}  // namespace headrace::ranks
