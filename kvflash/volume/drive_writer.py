"""A drive in service, with its two threads."""

from kvflash import _native
from kvflash.log.appender import Appender
from kvflash.log.drive import Drive
from kvflash.log.pace import Pace
from kvflash.log.worker import DriveWorker
from kvflash.policy.tier import Tier
from kvflash.volume.options import Options


class DriveWriter:
    def __init__(
        self, drive: Drive, tier: Tier, copier: _native.Queue, pace: Pace, options: Options
    ) -> None:
        self.drive = drive
        self.worker = DriveWorker(drive, tier, copier)
        self.appender = Appender(self.worker, options.staging_bytes, copier, pace, options.compress)
        self.keep_bytes = self.worker.headroom.keep_bytes

    def start(self) -> None:
        self.worker.start()
        self.appender.start()

    def stop(self) -> None:
        self.appender.stop()
        self.worker.stop()

    def add_to(self, allocator: _native.Allocator) -> None:
        headroom, appender = self.worker.headroom, self.appender
        allocator.add_drive(
            *(headroom.reserve, headroom.ahead, headroom.keep_bytes, appender.min_run_bytes),
            *(self.worker.wakeup.set, appender.wakeup.set),
        )
