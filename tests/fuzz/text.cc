// Text from procs and users: output, crash dumps, CPU lists and addresses. Nothing is dialled.

#include <unistd.h>

#include "fuzzer.h"
#include "monarch/gateway/dial.h"
#include "monarch/host/reports.h"
#include "monarch/host/screen.h"
#include "monarch/io/binding.h"

namespace monarch {

void fuzz(FuzzedDataProvider& input) {
  Screen screen;
  SimilarLines similar;
  const BlackBox box(BlackBox::make_memory());
  std::string text;
  while (input.remaining_bytes() != 0) {
    text = input.ConsumeRandomLengthString();
    screen.draw({.rank = input.ConsumeIntegralInRange(0U, 2U)}, "[mark] ", text);
    similar.add("[mark] ", text);
    accepts([&] { parse_cpu_list(text); });
    accepts([&] { host_and_port(text); });
  }
  similar.take();
  MONARCH_CHECK(pwrite(box.fd(), text.data(), text.size(), 0) >= 0);
  MONARCH_CHECK(write(box.fd(), text.data(), text.size()) >= 0);
  describe_activity(box);
  describe_remains(box, last_lines(text, 3));
}

}  // namespace monarch
