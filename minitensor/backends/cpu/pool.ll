; The thread pool, and the loop that runs a whole plan without returning to Python.
;
; A plan is a list of stages. A stage calls one function for each of its instances (devices) and
; each part of the work. These calls are numbered and dealt out to the threads in ranges. A thread
; that has finished its range takes from the others, so a descheduled thread holds nobody up.
; A stage with no function is the top or the bottom of a loop, and says which stage comes next.
; pool.py and executor.py build the same structures.

%Stage = type { ptr, ptr, i64, i64, i64, i64 } ; function, arguments, instances, words of each,
                                               ; most parts, cheap parts
%Batch = type { ptr, i64, ptr, ptr, i64, i64 } ; stages, their count, arguments, links,
                                               ; first stage, tests of a condition before a pause
%Branch = type { i64, ptr, i64, i64, i64, i64, i64, i64 } ; length, condition or null, counter's slot,
                                               ; iterations' slot, step, is the top, body, exit
%Thread = type { i64, ptr, ptr, i64, [12 x i64] } ; range (next | end << 32), scratch, pool, number
%Pool = type {
  i64, ptr, ptr, i64, i64, [11 x i64], ; thread count, threads, current stage, its parts, stop,
                                       ; the spins between two yields as a mask
  i64, [15 x i64],                     ; calls not yet finished
  i64, i64, [14 x i64],                ; sleepers, status
  [16 x i64], [16 x i64]               ; mutex, condition variable
}

declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()
declare ptr @memcpy(ptr, ptr, i64)
declare i64 @llvm.umax.i64(i64, i64)
declare i64 @llvm.umin.i64(i64, i64)

; Waits a moment. Now and then it lets another thread have the core.
define private void @wait_briefly(ptr %pool, i64 %spins) nounwind {
  call void @pause()
  %patience.at = getelementptr %Pool, ptr %pool, i64 0, i32 5, i64 0
  %patience = load i64, ptr %patience.at
  %phase = and i64 %spins, %patience
  %due = icmp eq i64 %phase, %patience
  br i1 %due, label %yield, label %done
yield:
  call i32 @sched_yield()
  br label %done
done:
  ret void
}

define private i1 @is_empty(i64 %range) nounwind {
  %next = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %empty = icmp uge i64 %next, %end
  ret i1 %empty
}

; Makes call number %call of the current stage.
define private void @make_call(ptr %pool, ptr %self, i64 %call) nounwind {
  %stage.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %stage = load ptr, ptr %stage.at
  %parts.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %parts = load i64, ptr %parts.at
  %function = load ptr, ptr %stage
  %first.at = getelementptr %Stage, ptr %stage, i64 0, i32 1
  %first = load ptr, ptr %first.at
  %words.at = getelementptr %Stage, ptr %stage, i64 0, i32 3
  %words = load i64, ptr %words.at
  %instance = udiv i64 %call, %parts
  %part = urem i64 %call, %parts
  %skip = mul i64 %instance, %words
  %arguments = getelementptr i64, ptr %first, i64 %skip
  %scratch.at = getelementptr %Thread, ptr %self, i64 0, i32 1
  %scratch = load ptr, ptr %scratch.at
  %status = getelementptr %Pool, ptr %pool, i64 0, i32 9
  call void %function(ptr %arguments, i64 %part, i64 %parts, ptr %scratch, ptr %status)
  ret void
}

; Empties this thread's range, then each other's. The stage is read only after a call has been
; claimed, and cannot change until that call is finished.
define private void @work(ptr %pool, ptr %self) nounwind {
entry:
  %count = load i64, ptr %pool
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %threads = load ptr, ptr %threads.at
  %number.at = getelementptr %Thread, ptr %self, i64 0, i32 3
  %number = load i64, ptr %number.at
  %unfinished = getelementptr %Pool, ptr %pool, i64 0, i32 6
  br label %visit
visit:
  %distance = phi i64 [0, %entry], [%further, %move_on]
  %sum = add i64 %number, %distance
  %victim = urem i64 %sum, %count
  %range.at = getelementptr %Thread, ptr %threads, i64 %victim
  br label %look
look:
  %range = load atomic i64, ptr %range.at acquire, align 8
  %empty = call i1 @is_empty(i64 %range)
  br i1 %empty, label %move_on, label %claim
claim:
  %shorter = add i64 %range, 1
  %outcome = cmpxchg ptr %range.at, i64 %range, i64 %shorter acq_rel acquire
  %claimed = extractvalue { i64, i1 } %outcome, 1
  br i1 %claimed, label %compute, label %look
compute:
  %call = and i64 %range, 4294967295
  call void @make_call(ptr %pool, ptr %self, i64 %call)
  %before = atomicrmw sub ptr %unfinished, i64 1 release
  br label %look
move_on:
  %further = add i64 %distance, 1
  %more = icmp ult i64 %further, %count
  br i1 %more, label %visit, label %done
done:
  ret void
}

; A worker spins for some hundred microseconds after its last work, then sleeps.
define ptr @worker(ptr %self) nounwind {
entry:
  %pool.at = getelementptr %Thread, ptr %self, i64 0, i32 2
  %pool = load ptr, ptr %pool.at
  %stop.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %sleepers = getelementptr %Pool, ptr %pool, i64 0, i32 8
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 11
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 12
  br label %poll
poll:
  %spins = phi i64 [0, %entry], [0, %busy], [%more_spins, %idle], [0, %awake]
  %range = load atomic i64, ptr %self acquire, align 8
  %empty = call i1 @is_empty(i64 %range)
  br i1 %empty, label %idle, label %busy
busy:
  call void @work(ptr %pool, ptr %self)
  br label %poll
idle:
  call void @wait_briefly(ptr %pool, i64 %spins)
  %more_spins = add i64 %spins, 1
  %tired = icmp ugt i64 %more_spins, 16384
  br i1 %tired, label %lie_down, label %poll
lie_down:
  call i32 @pthread_mutex_lock(ptr %mutex)
  %others = atomicrmw add ptr %sleepers, i64 1 seq_cst
  %last_look = load atomic i64, ptr %self seq_cst, align 8
  %still_empty = call i1 @is_empty(i64 %last_look)
  %stop = load atomic i64, ptr %stop.at seq_cst, align 8
  %goes_on = icmp eq i64 %stop, 0
  %sleeps = and i1 %still_empty, %goes_on
  br i1 %sleeps, label %sleep, label %awake
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %awake
awake:
  %remaining = atomicrmw sub ptr %sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br i1 %goes_on, label %poll, label %done
done:
  ret ptr null
}

define void @wake(ptr %pool) nounwind {
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 11
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 12
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret void
}

define private void @run_stage(ptr %pool, ptr %stage) nounwind {
entry:
  %count = load i64, ptr %pool
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %threads = load ptr, ptr %threads.at
  %instances.at = getelementptr %Stage, ptr %stage, i64 0, i32 2
  %instances = load i64, ptr %instances.at
  %most.at = getelementptr %Stage, ptr %stage, i64 0, i32 4
  %most = load i64, ptr %most.at
  %cheap.at = getelementptr %Stage, ptr %stage, i64 0, i32 5
  %cheap = load i64, ptr %cheap.at
  ; Enough parts that all instances together give every thread one call or, if cheap, up to eight.
  %offered = mul i64 %cheap, %instances
  %share.cheap = udiv i64 %offered, %count
  %share.some = call i64 @llvm.umax.i64(i64 %share.cheap, i64 1)
  %each = call i64 @llvm.umin.i64(i64 %share.some, i64 8)
  %wanted = mul i64 %count, %each
  %padded = add i64 %wanted, %instances
  %rounded = sub i64 %padded, 1
  %fair = udiv i64 %rounded, %instances
  %parts = call i64 @llvm.umin.i64(i64 %fair, i64 %most)
  %calls = mul i64 %parts, %instances
  %stage.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  store ptr %stage, ptr %stage.at
  %parts.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  store i64 %parts, ptr %parts.at
  %single = icmp eq i64 %calls, 1
  br i1 %single, label %alone, label %share
alone:
  call void @make_call(ptr %pool, ptr %threads, i64 0)
  ret void
share:
  %unfinished = getelementptr %Pool, ptr %pool, i64 0, i32 6
  store atomic i64 %calls, ptr %unfinished release, align 8
  %used = call i64 @llvm.umin.i64(i64 %count, i64 %calls)
  br label %deal
deal:
  %thread = phi i64 [0, %share], [%next, %deal]
  %start = phi i64 [0, %share], [%end, %deal]
  %next = add i64 %thread, 1
  %scaled = mul i64 %next, %calls
  %end = udiv i64 %scaled, %used
  %high = shl i64 %end, 32
  %range = or i64 %high, %start
  %range.at = getelementptr %Thread, ptr %threads, i64 %thread
  store atomic i64 %range, ptr %range.at seq_cst, align 8
  %more = icmp ult i64 %next, %used
  br i1 %more, label %deal, label %dealt
dealt:
  %sleepers.at = getelementptr %Pool, ptr %pool, i64 0, i32 8
  %sleepers = load atomic i64, ptr %sleepers.at seq_cst, align 8
  %all_awake = icmp eq i64 %sleepers, 0
  br i1 %all_awake, label %join_in, label %rouse
rouse:
  call void @wake(ptr %pool)
  br label %join_in
join_in:
  call void @work(ptr %pool, ptr %threads)
  br label %poll
poll:
  %spins = phi i64 [0, %join_in], [%more_spins, %wait]
  %left = load atomic i64, ptr %unfinished acquire, align 8
  %finished = icmp eq i64 %left, 0
  br i1 %finished, label %done, label %wait
wait:
  call void @wait_briefly(ptr %pool, i64 %spins)
  %more_spins = add i64 %spins, 1
  br label %poll
done:
  ret void
}

; Sets each of a stage's arguments, number n of the batch's, to table[links[2n]] + links[2n + 1].
define private void @link(ptr %stage, ptr %all_arguments, ptr %all_links, ptr %table) nounwind {
entry:
  %all = load %Stage, ptr %stage
  %arguments = extractvalue %Stage %all, 1
  %instances = extractvalue %Stage %all, 2
  %each = extractvalue %Stage %all, 3
  %words = mul i64 %instances, %each
  %own = ptrtoint ptr %arguments to i64
  %first = ptrtoint ptr %all_arguments to i64
  %skipped = sub i64 %own, %first
  %links = getelementptr [2 x i8], ptr %all_links, i64 %skipped
  br label %next_word
next_word:
  %word = phi i64 [0, %entry], [%word.next, %one_word]
  %unlinked = icmp ult i64 %word, %words
  br i1 %unlinked, label %one_word, label %done
one_word:
  %slot.at = getelementptr [2 x i64], ptr %links, i64 %word, i64 0
  %slot = load i64, ptr %slot.at
  %offset.at = getelementptr [2 x i64], ptr %links, i64 %word, i64 1
  %offset = load i64, ptr %offset.at
  %base.at = getelementptr i64, ptr %table, i64 %slot
  %base = load i64, ptr %base.at
  %value = add i64 %base, %offset
  %argument.at = getelementptr i64, ptr %arguments, i64 %word
  store i64 %value, ptr %argument.at
  %word.next = add i64 %word, 1
  br label %next_word
done:
  ret void
}

; Starts a loop's counter or moves it on. Returns the stage that comes next.
define private i64 @branch(ptr %arguments, ptr %table) nounwind {
entry:
  %all = load %Branch, ptr %arguments
  %length = extractvalue %Branch %all, 0
  %condition = extractvalue %Branch %all, 1
  %counter.slot = extractvalue %Branch %all, 2
  %iterations.slot = extractvalue %Branch %all, 3
  %step = extractvalue %Branch %all, 4
  %top = extractvalue %Branch %all, 5
  %body = extractvalue %Branch %all, 6
  %exit = extractvalue %Branch %all, 7
  %counter.at = getelementptr i64, ptr %table, i64 %counter.slot
  %last = load i64, ptr %counter.at
  %is_top = icmp ne i64 %top, 0
  %is_down = icmp slt i64 %step, 0
  %outside = select i1 %is_down, i64 %length, i64 -1
  %before = select i1 %is_top, i64 %outside, i64 %last
  %counter = add i64 %before, %step
  %in_range = icmp ult i64 %counter, %length
  br i1 %in_range, label %choose, label %leave
choose:
  %is_counted = icmp eq ptr %condition, null
  br i1 %is_counted, label %repeat, label %test
test:
  %flag = load i8, ptr %condition
  %holds = icmp ne i8 %flag, 0
  br i1 %holds, label %repeat, label %leave
repeat:
  store i64 %counter, ptr %counter.at
  %iterations.at = getelementptr i64, ptr %table, i64 %iterations.slot
  %iterations = load i64, ptr %iterations.at
  %more = add i64 %iterations, 1
  store i64 %more, ptr %iterations.at
  ret i64 %body
leave:
  ret i64 %exit
}

; Runs the stages. Returns the status: zero, or the size that an index was out of range for, which
; ends the run after its stage. A loop with a condition may never end, so after so many tests it
; pauses, for Python to handle signals: it then returns ~n, and stage n is the one to go on from.
define i64 @run(ptr %pool, ptr %batch, ptr %table) nounwind {
entry:
  %all = load %Batch, ptr %batch
  %stages = extractvalue %Batch %all, 0
  %count = extractvalue %Batch %all, 1
  %arguments = extractvalue %Batch %all, 2
  %links = extractvalue %Batch %all, 3
  %first = extractvalue %Batch %all, 4
  %allowed = extractvalue %Batch %all, 5
  %status.at = getelementptr %Pool, ptr %pool, i64 0, i32 9
  store i64 0, ptr %status.at
  br label %next_stage
next_stage:
  %index = phi i64 [%first, %entry], [%index.next, %call], [%target, %jump]
  %tests = phi i64 [0, %entry], [%tests, %call], [%tests.next, %jump]
  %status = load i64, ptr %status.at
  %fine = icmp eq i64 %status, 0
  %remains = icmp ult i64 %index, %count
  %goes_on = and i1 %fine, %remains
  br i1 %goes_on, label %one_stage, label %done
one_stage:
  %stage = getelementptr %Stage, ptr %stages, i64 %index
  call void @link(ptr %stage, ptr %arguments, ptr %links, ptr %table)
  %function = load ptr, ptr %stage
  %is_branch = icmp eq ptr %function, null
  br i1 %is_branch, label %jump, label %call
call:
  call void @run_stage(ptr %pool, ptr %stage)
  %index.next = add i64 %index, 1
  br label %next_stage
jump:
  %branch.at = getelementptr %Stage, ptr %stage, i64 0, i32 1
  %branch = load ptr, ptr %branch.at
  %target = call i64 @branch(ptr %branch, ptr %table)
  %condition.at = getelementptr %Branch, ptr %branch, i64 0, i32 1
  %condition = load ptr, ptr %condition.at
  %is_test = icmp ne ptr %condition, null
  %tested = zext i1 %is_test to i64
  %tests.next = add i64 %tests, %tested
  %is_due = icmp ugt i64 %tests.next, %allowed
  br i1 %is_due, label %pause, label %next_stage
pause:
  %resume = xor i64 %target, -1
  ret i64 %resume
done:
  ret i64 %status
}

; The transport between host devices, called like a kernel. The arguments are: to, from, bytes in
; a row, rows, and the bytes from row to row on either side. Parts share the rows, or the bytes
; of a single row. Memory that is in its place already is left alone.
define void @copy(ptr %arguments, i64 %part, i64 %parts, ptr %scratch, ptr %status) nounwind {
entry:
  %all = load { ptr, ptr, i64, i64, i64, i64 }, ptr %arguments
  %to = extractvalue { ptr, ptr, i64, i64, i64, i64 } %all, 0
  %from = extractvalue { ptr, ptr, i64, i64, i64, i64 } %all, 1
  %bytes = extractvalue { ptr, ptr, i64, i64, i64, i64 } %all, 2
  %rows = extractvalue { ptr, ptr, i64, i64, i64, i64 } %all, 3
  %to.step = extractvalue { ptr, ptr, i64, i64, i64, i64 } %all, 4
  %from.step = extractvalue { ptr, ptr, i64, i64, i64, i64 } %all, 5
  %one_row = icmp eq i64 %rows, 1
  %total = select i1 %one_row, i64 %bytes, i64 %rows
  %low = mul i64 %total, %part
  %high = add i64 %low, %total
  %first = udiv i64 %low, %parts
  %end = udiv i64 %high, %parts
  %in_place = icmp eq ptr %to, %from
  br i1 %in_place, label %done, label %choose
choose:
  br i1 %one_row, label %flat, label %next_row
flat:
  %to.flat = getelementptr i8, ptr %to, i64 %first
  %from.flat = getelementptr i8, ptr %from, i64 %first
  %length = sub i64 %end, %first
  call ptr @memcpy(ptr %to.flat, ptr %from.flat, i64 %length)
  br label %done
next_row:
  %row = phi i64 [%first, %choose], [%row.next, %one]
  %more = icmp ult i64 %row, %end
  br i1 %more, label %one, label %done
one:
  %to.offset = mul i64 %row, %to.step
  %from.offset = mul i64 %row, %from.step
  %to.row = getelementptr i8, ptr %to, i64 %to.offset
  %from.row = getelementptr i8, ptr %from, i64 %from.offset
  call ptr @memcpy(ptr %to.row, ptr %from.row, i64 %bytes)
  %row.next = add i64 %row, 1
  br label %next_row
done:
  ret void
}
