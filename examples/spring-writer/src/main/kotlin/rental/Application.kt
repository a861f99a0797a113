package rental

import kotlin.system.exitProcess
import org.springframework.beans.factory.getBean
import org.springframework.boot.autoconfigure.SpringBootApplication
import org.springframework.boot.runApplication

@SpringBootApplication
class Application

fun main(args: Array<String>) {
    val memberId = args.getOrNull(0)?.toLongOrNull()
    val itemId = args.getOrNull(1)?.toLongOrNull()
    if (memberId == null || itemId == null || args.size != 3) {
        System.err.println("Usage: java -jar spring-writer.jar MEMBER_ID ITEM_ID PICK_UP_TIME")
        exitProcess(2)
    }
    runApplication<Application>().use { it.getBean<RentalService>().apply(memberId, itemId, args[2]) }
}
